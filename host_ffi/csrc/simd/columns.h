// Sums of columns, each times its neuron's activation. Four neurons' bytes are interleaved before
// they are decoded, so that one integer dot product adds four columns. The sums are exact, so the
// decode and prefill kernels give the same bits.
//
// A vector's lanes are [quarter][group] of a slab, and outputs are kept as [slab][step][lane].
#pragma once

#include "gather.h"

namespace moejax::MOEJAX_ISA {

constexpr int kQuads = kColumnBlock / 4;
constexpr int kSlabVectors = kSlab / kLanes;

// One slab's scales of every neuron, as [neuron % 4][neuron / 4][group].
struct SlabScales {
  SlabScales(const ColumnSum& job, const uint8_t* const* entries, int slab) {
    const int64_t offset = job.scales_offset + slab * sizeof halves[0][0];
    for (int quad = 0; quad < round_up(job.picked.count, kLanes) / 4; ++quad) {
      for (int n = 0; n < 4; ++n) {
        const uint8_t* own = entries[smaller(4 * quad + n, job.picked.count - 1)];
        std::memcpy(halves[n][quad], settled_address(own + offset), sizeof halves[0][0]);
      }
    }
  }

  uint8_t halves[4][kQuads][2 * kSlabGroups];
};

// One token's activations times a slab's scales, rounded to int8 with a step for each group.
struct Factors {
  void round(const SlabScales& scales, const float* activations, int count, int zero) {
    F32 products[kColumnBlock / kLanes][4], peak{};
    const int vectors = ceil_div(count, kLanes);
    for (int v = 0; v < vectors; ++v) {
      const F32 own = load_up_to(activations + v * kLanes, count - v * kLanes);
      unroll<4>([&]<int I>() {
        products[v][I] = spread<I>(own) * load_bfloat16(scales.halves[I][v * kLanes / 4]);
        peak = max(peak, abs(products[v][I]));
      });
    }
    across_blocks([&]<int Distance>() { peak = max(peak, exchange<Distance>(peak)); });
    const F32 inverse = peak > 1e-30f ? 127.0f / peak : F32{};
    I32 sum{};
    for (int v = 0; v < vectors; ++v) {
      U32 bytes{};
      unroll<4>([&]<int I>() {
        bytes |= (U32(fma(products[v][I], inverse, splat(kRounder))) & 0xffu) << 8 * I;
      });
      store(codes[v * kLanes / 4], bytes);
      sum = Dot<127>::add(sum, U32{} + 0x01010101u, I32(bytes));
    }
    across_blocks([&]<int Distance>() { sum += exchange<Distance>(sum); });
    step = peak * (1.0f / 127);
    start = sum * -zero;
  }

  MOEJAX_INLINE I32 of(int quad) const { return I32(load_table(codes[quad])); }

  uint8_t codes[kQuads][4 * kSlabGroups];
  F32 step;
  I32 start;  // Of the dot products, so that they are of levels less the zero.
};

// Gives each vector of one slab's levels to `use`, with the bytes of four neurons in each lane.
template <typename Decoder, typename Use>
MOEJAX_INLINE void decode_quad(const Decoder& decoder, const uint8_t* const (&slabs)[4], Use use) {
  constexpr int kFirstLines = 2 * Decoder::kFirst, kLines = kFirstLines + 2 * Decoder::kSecond;
  // Before each plane stands the line that ends the previous quarters.
  alignas(64) uint8_t lines[kLines + 5][64];
  unroll<ceil_div(kLines, 4) * kTileVectors>([&]<int I>() __attribute__((always_inline)) {
    U32 own[4];
    for (int n = 0; n < 4; ++n) own[n] = load<U32>(slabs[n] + I * sizeof(U32));
    interleave_bytes(own);
    for (int n = 0; n < 4; ++n) {
      const int line = I / kTileVectors * 4 + n;
      store(lines[line + 1 + (line >= kFirstLines)] + I % kTileVectors * sizeof(U32), own[n]);
    }
  });
  const auto continue_from = [&](int last, int before) __attribute__((always_inline)) {
    for (int v = 0; v < kTileVectors; ++v) {
      const U32 earlier = v ? load<U32>(lines[last] + (v - 1) * sizeof(U32)) : U32{};
      store(lines[before] + v * sizeof(U32),
            next_block(earlier, load<U32>(lines[last] + v * sizeof(U32))));
    }
  };
  continue_from(kFirstLines, 0);
  if constexpr (Decoder::kSecond > 0) continue_from(kLines + 1, kFirstLines + 1);
#pragma GCC unroll 1
  for (int v = 0; v < kTileVectors; ++v) {
    unroll<kSteps>([&]<int Step>() __attribute__((always_inline)) {
      use.template operator()<Step>(
          Step * kTileVectors + v, decoder.template levels<Step, true>(lines[1] + v * sizeof(U32)));
    });
  }
}

MOEJAX_INLINE void emit(const ColumnSum& job, const Weighing& operand, int place, I32 dot,
                        F32 step) {
  float* const output = operand.output + job.first_slab * kSlab + place * kLanes;
  const F32 product = to_float(dot) * step;
  store(output, job.accumulate ? fma(product, splat(operand.gain), load(output)) : product);
}

// Decode: one token, reading four records at a time from start to end.
template <typename Decoder>
__attribute__((noinline)) void sum_for_one(const ColumnSum& job, const Weighing& operand,
                                           const Decoder decoder) {
  using Dot = Dot < Decoder::kLimit<127 ? 127 : Decoder::kLimit>;
  constexpr int kBytes = slab_bytes(Decoder::kFirst + Decoder::kSecond);
  const int count = job.picked.count;
  const int distance = round_up(ceil_div(kGatherAhead, job.slabs * kBytes), 4);
  const uint8_t* entries[kColumnBlock + kGatherAhead / kBytes + 8];
  list_entries(job.picked, job.upcoming, count + 3 + distance, entries);
  Factors factors[kMostSlabs];
  I32 dots[kMostSlabs][kSlabVectors];
  for (int slab = 0; slab < job.slabs; ++slab) {
    factors[slab].round(SlabScales(job, entries, slab), operand.activations, count,
                        job.format->zero);
    for (I32& dot : dots[slab]) dot = factors[slab].start;
  }
  for (int first = 0; first < count; first += 4) {
    const uint8_t* slabs[4];
    for (int n = 0; n < 4; ++n) slabs[n] = entries[smaller(first + n, count - 1)];
    EntryPrefetcher later(entries + first + distance, 4, job.slabs * kBytes);
    for (int slab = 0; slab < job.slabs; ++slab) {
      if (first == 0 && job.accumulate) {
        prefetch_lines<kSlab * sizeof(float), 3>(operand.output + (job.first_slab + slab) * kSlab);
      }
      const I32 codes = factors[slab].of(first / 4);
      I32* __restrict const own = dots[slab];
      decode_quad(decoder, slabs,
                  [&]<int Step>(int place, U32 levels) __attribute__((always_inline)) {
                    I32 sum = Dot::add(own[place], levels, codes);
                    trickle<ceil_div(4 * kBytes / 64, kTileVectors), Step>(later, sum);
                    own[place] = sum;
                  });
      for (const uint8_t*& each : slabs) each += kBytes;
    }
  }
  for (int slab = 0; slab < job.slabs; ++slab) {
    for (int place = 0; place < kSlabVectors; ++place) {
      emit(job, operand, slab * kSlabVectors + place, dots[slab][place], factors[slab].step);
    }
  }
}

using SlabLevels = U32[kSlabVectors / kBlockVectors][kQuads][kBlockVectors];

template <typename Decoder>
__attribute__((noinline)) void unpack_slab(const ColumnSum& job, int slab, const Decoder decoder,
                                           U32 (*__restrict output)[kQuads][kBlockVectors]) {
  constexpr int kBytes = slab_bytes(Decoder::kFirst + Decoder::kSecond);
  const bool last = slab + 1 == job.slabs;
  const Picked& next = last ? job.upcoming : job.picked;
  for (int first = 0; first < job.picked.count; first += 4) {
    const uint8_t* slabs[4];
    for (int n = 0; n < 4; ++n) {
      slabs[n] = job.picked.at(smaller(first + n, job.picked.count - 1)) + slab * kBytes;
      const uint8_t* later = next.at(smaller(first + n, next.count - 1));
      prefetch_lines<kBytes, 2>(ahead(later, (last ? 0 : slab + 1) * kBytes));
    }
    decode_quad(decoder, slabs,
                [&]<int>(unsigned place, U32 levels) __attribute__((always_inline)) {
                  output[place / kBlockVectors][first / 4][place % kBlockVectors] = levels;
                });
  }
}

// Prefill: a few of the tokens, times a slab that was unpacked for all of them.
template <int Limit, int Tokens>
__attribute__((noinline)) void sum_unpacked(const ColumnSum& job, const Weighing* operands,
                                            int slab, const SlabLevels& levels,
                                            const Factors* factors) {
  const auto each = [](auto body) __attribute__((always_inline)) {
    unroll<Tokens * kBlockVectors>([&]<int I>() __attribute__((always_inline)) {
      body(I / kBlockVectors, I % kBlockVectors);
    });
  };
  const int quads = ceil_div(job.picked.count, 4);
  for (int block = 0; block < kSlabVectors / kBlockVectors; ++block) {
    const int place = slab * kSlabVectors + block * kBlockVectors;
    I32 dots[Tokens][kBlockVectors];
    each([&](int t, int v) {
      dots[t][v] = factors[t].start;
      __builtin_prefetch(operands[t].output + job.first_slab * kSlab + (place + v) * kLanes, 1);
    });
#pragma GCC unroll 1
    for (int quad = 0; quad < quads; ++quad) {
      for_each<Tokens>(
          [&](int t) { add_each<Dot<Limit>>(dots[t], levels[block][quad], factors[t].of(quad)); });
    }
    each([&](int t, int v) { emit(job, operands[t], place + v, dots[t][v], factors[t].step); });
  }
}

inline void sum_columns(const ColumnSum& job) {
  with_decoder(*job.format, [&]<typename Decoder>(const Decoder& decoder) {
    if (job.operand_count == 1) return sum_for_one(job, job.operands[0], decoder);
    SlabLevels levels;
    const uint8_t* entries[kColumnBlock];
    list_entries(job.picked, job.upcoming, job.picked.count, entries);
    for (int slab = 0; slab < job.slabs; ++slab) {
      unpack_slab(job, slab, decoder, levels);
      const SlabScales scales(job, entries, slab);
      for (int first = 0; first < job.operand_count; first += kBlockTokens) {
        const int count = smaller(kBlockTokens, job.operand_count - first);
        Factors factors[kBlockTokens];
        for (int t = 0; t < count; ++t) {
          factors[t].round(scales, job.operands[first + t].activations, job.picked.count,
                           job.format->zero);
        }
        with_constant<kBlockTokens>(count, [&]<int Tokens>() {
          constexpr int kLimit = Decoder::kLimit < 127 ? 127 : Decoder::kLimit;
          sum_unpacked<kLimit, Tokens>(job, job.operands + first, slab, levels, factors);
        });
      }
    }
  });
}

inline void mix_slab(const Weighing* parts, int count, int slab, int width, float* output) {
  F32 sums[kSlabVectors] = {};
  for (const Weighing* part = parts; part < parts + count; ++part) {
    for (int v = 0; v < kSlabVectors; ++v) {
      sums[v] = fma(load(part->output + slab * kSlab + v * kLanes), splat(part->gain), sums[v]);
    }
  }
  // By lane, a quarter's steps are consecutive columns.
  F32 groups[kSlabGroups][kGroupVectors];
  for (int step = 0; step < kSteps; step += kLanes) {
    for (int v = 0; v < kTileVectors; ++v) {
      U32 square[kLanes];
      for (int i = 0; i < kLanes; ++i) square[i] = U32(sums[(step + i) * kTileVectors + v]);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) {
        const int lane = v * kLanes + i;
        groups[lane % kSlabGroups][(lane / kSlabGroups * kSteps + step) / kLanes] = F32(square[i]);
      }
    }
  }
  for (int group = 0; group < kSlabGroups; ++group) {
    store_unrotated(groups[group], 1.0f, slab * kSlab + group * kGroup, width, output);
  }
}

}  // namespace moejax::MOEJAX_ISA
