// Records that several tokens of a prompt pick are unpacked once for all of them. The sums are
// those of gather.h and columns.h, bit for bit.
#pragma once

#include "columns.h"

namespace moejax::MOEJAX_ISA {

// One row alone has no others to fill a vector's lanes, so here they are kLanes of its groups.
struct Stretch {
  I32 codes[kSteps];
  F32 scales;
  I32 sums;
};
static_assert(sizeof(Stretch) == kLanes * sizeof(Activations));

// The same groups of a record's two rows.
struct RowPair {
  U32 levels[kSteps][2];
  F32 scales[2];
};
static_assert(sizeof(RowPair) == kLanes * kUnpackedPairBytes);

inline void stretch(const Activations* input, int groups, Activations* output) {
  for (int first = 0; first < groups; first += kLanes) {
    Stretch own;
    for (int lane = 0; lane < kLanes; ++lane) {
      const Activations& group = input[smaller(first + lane, groups - 1)];
      for (int step = 0; step < kSteps; ++step) own.codes[step][lane] = group.codes[step];
      own.scales[lane] = group.scale, own.sums[lane] = group.sum;
    }
    std::memcpy(output + first, &own, sizeof own);
  }
}

template <typename Decoder>
__attribute__((noinline)) void unpack_pair(const PairProduct& job, const Decoder decoder) {
  constexpr int kLines = Decoder::kGroupBytes / 64;
  const int64_t size = row_bytes(job.groups, Decoder::kFirst + Decoder::kSecond);
  for (int line = 0; line < 2 * size; line += 64) prefetch_lines<64, 2>(ahead(job.upcoming, line));
  RowPair* pair = static_cast<RowPair*>(job.scratch);
  for (int first = 0; first < job.groups; first += kLanes, ++pair) {
    for (int row = 0; row < 2; ++row) {
      const uint8_t* const codes = job.rows + row * size;
      alignas(64) uint8_t lines[round_up(kLines, kLanes)][64];
      for (int line = 0; line < kLines; line += kLanes) {
        U32 words[kLanes];
        unroll<kLanes>([&]<int I>() __attribute__((always_inline)) {
          words[I] = load<U32>(codes + (smaller(first + I, job.groups - 1) * kLines + line) * 4);
        });
        transpose(words);
        unroll<kLanes>([&]<int I>()
                           __attribute__((always_inline)) { store(lines[line + I], words[I]); });
      }
      decoder.unpack(lines[0], &pair->levels[0][row], 2);
      pair->scales[row] = load_bfloat16(codes + job.groups * kLines * 4 + first * 2);
    }
  }
}

template <int Limit, int Tokens>
__attribute__((noinline)) void multiply_unpacked_pair(const PairProduct& job,
                                                      const Operand* operands) {
  using Dot = Dot<Limit>;
  const auto each = [](auto body) __attribute__((always_inline)) {
    unroll<2 * Tokens>([&]<int I>() __attribute__((always_inline)) { body(I, I / 2, I % 2); });
  };
  const RowPair* pair = static_cast<const RowPair*>(job.scratch);
  F32 sums{};
  for (int group = 0; group < job.groups; group += kLanes, ++pair) {
    const Stretch* inputs[Tokens];
    for (int t = 0; t < Tokens; ++t) {
      inputs[t] = static_cast<const Stretch*>(ahead(settled_address(operands[t].input) + group, 0));
    }
    U32 dots[kLanes] = {}, scales[kLanes] = {};
    each([&](int i, int t, int) { dots[i] = U32(inputs[t]->sums * -job.format->zero); });
    constexpr int kDepth = Dot::kDepth < kSteps ? Dot::kDepth : 1;
#pragma GCC unroll 1
    for (int first = 0; first < kSteps; first += kDepth) {
      I32 partial[Tokens][2];
      each([&](int i, int t, int row) { partial[t][row] = kDepth == 1 ? I32(dots[i]) : I32{}; });
      unroll<kDepth>([&]<int I>() __attribute__((always_inline)) {
        for_each<Tokens>([&](int t) {
          add_each<Dot>(partial[t], pair->levels[first + I], inputs[t]->codes[first + I]);
        });
      });
      each([&](int i, int t, int row) {
        dots[i] = kDepth == 1 ? U32(partial[t][row]) : dots[i] + U32(Dot::total(partial[t][row]));
      });
    }
    each([&](int i, int t, int row) { scales[i] = U32(pair->scales[row] * inputs[t]->scales); });
    transpose(dots), transpose(scales);
    unroll<kLanes>([&]<int I>() __attribute__((always_inline)) {
      if (group + I < job.groups) sums = fma(to_float(I32(dots[I])), F32(scales[I]), sums);
    });
  }
  each([&](int i, int t, int row) { operands[t].output[row] = sums[i]; });
}

inline void multiply_pair(const PairProduct& job) {
  constexpr int kTokens = kLanes / 2;
  with_decoder(*job.format, [&]<typename Decoder>(const Decoder& decoder) {
    unpack_pair(job, decoder);
    for (int first = 0; first < job.operand_count; first += kTokens) {
      with_constant<kTokens>(smaller(kTokens, job.operand_count - first), [&]<int Tokens>() {
        multiply_unpacked_pair<Decoder::kLimit, Tokens>(job, job.operands + first);
      });
    }
  });
}

// One slab of each column of a run. Interleaving a line of four gives vectors of `decode_quad`'s.
using RunLevels = U32[kSlab / 64][kRun][kTileVectors];

template <typename Decoder>
__attribute__((noinline)) void unpack_run(const ColumnSum& job, const Decoder decoder,
                                          RunLevels& output) {
  constexpr int kBytes = slab_bytes(Decoder::kFirst + Decoder::kSecond), kAhead = 16;
  const int last = job.picked.count - 1;
  for (int first = 0; first <= last; first += 4) {
    const uint8_t* slabs[4];
    for (int n = 0; n < 4; ++n) {
      slabs[n] = job.picked.at(smaller(first + n, last));
      const uint8_t* later = job.picked.at(smaller(first + n + kAhead, last));
      prefetch_lines<kBytes, 3>(later), prefetch_lines<64, 2>(ahead(later, job.scales_offset));
    }
    U32 levels[kSlabVectors / 4][4];
    decode_quad(decoder, slabs, [&]<int>(unsigned place, U32 own) __attribute__((always_inline)) {
      levels[place / 4][place % 4] = own;
    });
    for (int v = 0; v < kSlabVectors / 4; ++v) {
      U32 own[4] = {levels[v][0], levels[v][1], levels[v][2], levels[v][3]};
      interleave_bytes(own), interleave_bytes(own);  // A third time restores them.
      for (int n = 0; n < 4; ++n) output[v / kTileVectors][first + n][v % kTileVectors] = own[n];
    }
  }
}

inline void unpack_columns(const ColumnSum& job, void* output) {
  with_decoder(*job.format, [&](const auto& decoder) {
    unpack_run(job, decoder, *static_cast<RunLevels*>(output));
  });
}

template <int Limit>
__attribute__((noinline)) void sum_picked(const ColumnSum& job, const RunLevels& levels) {
  const Weighing& operand = job.operands[0];
  const int count = job.picked.count, quads = ceil_div(count, 4);
  const uint8_t* entries[kColumnBlock];
  list_entries(job.picked, job.picked, count, entries);
  prefetch_lines<kSlab * sizeof(float), 3>(operand.output + job.first_slab * kSlab);
  Factors factors;
  factors.round(SlabScales(job, entries, 0), operand.activations, count, job.format->zero);
  uint32_t offsets[kColumnBlock];
  for (int i = 0; i < 4 * quads; ++i) {
    offsets[i] = uint32_t(job.picked.indices[smaller(i, count - 1)]) % kRun * 64;
  }
  for (int line = 0; line < kSlab / 64; ++line) {
    I32 dots[4 * kTileVectors];
    for (I32& dot : dots) dot = factors.start;
#pragma GCC unroll 1
    for (int quad = 0; quad < quads; ++quad) {
      unroll<kTileVectors>([&]<int V>() __attribute__((always_inline)) {
        U32 own[4];
        for (int n = 0; n < 4; ++n) {
          own[n] = load<U32>(ahead(&levels[line][0][V], offsets[4 * quad + n]));
        }
        interleave_bytes(own);
        for (int n = 0; n < 4; ++n) {
          dots[4 * V + n] = Dot<Limit>::add(dots[4 * V + n], own[n], factors.of(quad));
        }
      });
    }
    unroll<4 * kTileVectors>([&]<int I>() __attribute__((always_inline)) {
      emit(job, operand, line * 4 * kTileVectors + I, dots[I], factors.step);
    });
  }
}

inline void sum_unpacked_columns(const ColumnSum& job, const void* levels) {
  with_decoder(*job.format, [&]<typename Decoder>(const Decoder&) {
    constexpr int kLimit = Decoder::kLimit < 127 ? 127 : Decoder::kLimit;
    sum_picked<kLimit>(job, *static_cast<const RunLevels*>(levels));
  });
}

}  // namespace moejax::MOEJAX_ISA
