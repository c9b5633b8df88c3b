// Packed matrices times int8 activations. A group's products are summed exactly, as integers, and
// groups are added in order, so the decode and prefill kernels give the same bits.
#pragma once

#include "decoder.h"

namespace moejax::MOEJAX_ISA {

// Lines are fetched to L2 far ahead, since it can wait for more of them at once than L1 can.
constexpr int kFarBytes = 16384, kNearBytes = 2048;
constexpr int kFewTokens = kLanes == 16 ? 3 : kLanes == 8 ? 2 : 1;  // As registers allow.
constexpr int kBlockTiles = kBlockVectors / kTileVectors;
constexpr int kTokensPerUnpack = 96;  // Their sums and inputs stay in L1 beside the levels.

MOEJAX_INLINE F32 add_group(F32 sum, I32 dot, F32 scales, const Activations& input) {
  return fma(to_float(dot), scales * input.scale, sum);
}

// Delivers the kLanes sums that start at `row` of the product.
MOEJAX_INLINE void emit(const Product& product, const Operand& operand, int row, F32 sum) {
  const int left = product.rows - row;
  if (left <= 0) return;
  float* output = operand.output + product.first_row + row;
  if (product.accumulate) sum = fma(sum, splat(operand.gain), load_up_to(output, left));
  store_up_to(output, sum, left);
}

// GCC drops a call of a function that only prefetches, unless that function must be inlined.
template <int Bytes, int Locality>
MOEJAX_INLINE void prefetch_lines(const void* address) {
#pragma GCC unroll 32
  for (int line = 0; line < Bytes; line += 64) {
    __builtin_prefetch(ahead(address, line), 0, Locality);
  }
}

// An offset in the product's tiles, running on into the upcoming ones.
MOEJAX_INLINE const void* onward(const Product& product, int64_t offset, int64_t size) {
  return offset < size ? ahead(product.tiles, offset) : ahead(product.upcoming, offset - size);
}

// Calls ask(line) for `Lines` lines, spread over a group's steps. Asked for in a burst, they
// overflow the core's queue of misses, and on Zen 4 arrive at half the rate.
template <int Lines, int Step, typename Ask>
MOEJAX_INLINE void trickle(Ask& ask, I32& work) {
  constexpr int kFirst = ceil_div(Step * Lines, kSteps),
                kEnd = ceil_div((Step + 1) * Lines, kSteps);
  for (int line = kFirst; line < kEnd; ++line) ask(line);
  if constexpr (kFirst < kEnd) keep_order(work);
}

// One group of one tile, with levels going straight from the decoder into the dot products.
// Meanwhile it asks for `Lines` later lines.
template <int Lines, int Tokens, typename Decoder, typename Ask>
MOEJAX_INLINE void add_products(const Decoder& decoder, const uint8_t* codes, const uint8_t* scales,
                                const Activations* const (&inputs)[Tokens],
                                F32 (&sums)[Tokens][kTileVectors], Ask&& ask) {
  using Dot = Dot<Decoder::kLimit>;
  constexpr int kChains = ceil_div(Dot::kChains, Tokens * kTileVectors);
  const auto each = [](auto body) __attribute__((always_inline)) {
    unroll<Tokens * kTileVectors>(
        [&]<int I>() __attribute__((always_inline)) { body(I % Tokens, I / Tokens); });
  };
  I32 dots[Tokens][kTileVectors], chains[Tokens][kTileVectors][kChains] = {};
  each([&](int t, int v) { dots[t][v] = splat(-decoder.format.zero * inputs[t]->sum); });
  unroll<kSteps>([&]<int Step>() __attribute__((always_inline)) {
    trickle<Lines, Step>(ask, chains[0][0][0]);
    U32 levels;
    each([&](int t, int v) __attribute__((always_inline)) {
      if (t == 0) levels = decoder.template levels<Step>(codes + v * sizeof(U32));
      I32& chain = chains[t][v][Step % kChains];
      chain = Dot::add(chain, levels, splat(inputs[t]->codes[Step]));
      if constexpr ((Step + 1) % Dot::kDepth == 0) {
        for (I32& part : chains[t][v]) {
          dots[t][v] = settled(dots[t][v] + Dot::total(part));
          part = I32{};
        }
      }
    });
  });
  each([&](int t, int v) {
    const F32 own = load_bfloat16(scales + v * kLanes * 2);
    sums[t][v] = add_group(sums[t][v], dots[t][v], own, *inputs[t]);
  });
}

// Decode: a few tokens.
template <int Tokens, typename Decoder>
__attribute__((noinline)) void multiply_few(const Product& product, const Decoder decoder) {
  const int tiles = ceil_div(product.rows, kTileRows);
  const int64_t size = tiles * product.tile_bytes, header = scale_bytes(product.groups);
  const int64_t far = min<int64_t>(kFarBytes, size), near = min<int64_t>(kNearBytes, size);
  const auto prefetcher = [&](int64_t offset) __attribute__((always_inline)) {
    return [later = onward(product, offset + far, size),
            soon = onward(product, offset + near, size)](int line) __attribute__((always_inline)) {
      prefetch_lines<64, 2>(ahead(later, 64 * line)), prefetch_lines<64, 3>(ahead(soon, 64 * line));
    };
  };
  for (int tile = 0; tile < tiles; ++tile) {
    const int64_t start = tile * product.tile_bytes;
    for (int line = 0; line < header / 64; ++line) prefetcher(start)(line);
    F32 sums[Tokens][kTileVectors] = {};
    for (int group = 0; group < product.groups; ++group) {
      const int64_t offset = start + header + group * Decoder::kGroupBytes;
      const Activations* inputs[Tokens];
      for (int t = 0; t < Tokens; ++t) inputs[t] = product.operands[t].input + group;
      add_products<Decoder::kGroupBytes / 64>(decoder, product.tiles + offset,
                                              product.tiles + start + group * kTileRows * 2, inputs,
                                              sums, prefetcher(offset));
    }
    for (int t = 0; t < Tokens; ++t) {
      for (int v = 0; v < kTileVectors; ++v) {
        emit(product, product.operands[t], tile * kTileRows + v * kLanes, sums[t][v]);
      }
    }
  }
}

// One group of kBlockTiles tiles, unpacked.
struct Panel {
  U32 levels[kSteps][kBlockVectors];
  F32 scales[kBlockVectors];
  int group;
  int zero;
};

template <int Limit, int Tokens>
__attribute__((noinline)) void multiply_panel(const Panel& panel, const Operand* operands,
                                              F32 (*sums)[kBlockVectors]) {
  using Dot = Dot<Limit>;
  const Activations* inputs[Tokens];
  I32 dots[Tokens][kBlockVectors];
  const auto each = [](auto body) __attribute__((always_inline)) {
    unroll<Tokens * kBlockVectors>([&]<int I>() __attribute__((always_inline)) {
      body(I / kBlockVectors, I % kBlockVectors);
    });
  };
  for (int t = 0; t < Tokens; ++t) inputs[t] = settled_address(operands[t].input) + panel.group;
  each([&](int t, int v) { dots[t][v] = splat(-panel.zero * inputs[t]->sum); });
  for (int first = 0; first < kSteps; first += Dot::kDepth) {
    I32 partial[Tokens][kBlockVectors];
    constexpr bool kWhole = Dot::kDepth == kSteps;
    constexpr int kUnrolled = kWhole ? 1 : Dot::kDepth;
    each([&](int t, int v) { partial[t][v] = kWhole ? dots[t][v] : I32{}; });
#pragma GCC unroll 1
    for (int step = first; step < first + Dot::kDepth; step += kUnrolled) {
      unroll<kUnrolled>([&]<int I>() __attribute__((always_inline)) {
        unroll<Tokens>([&]<int T>() __attribute__((always_inline)) {
          add_each<Dot>(partial[T], panel.levels[step + I], splat(inputs[T]->codes[step + I]));
        });
      });
    }
    each([&](int t, int v) {
      dots[t][v] = kWhole ? partial[t][v] : dots[t][v] + Dot::total(partial[t][v]);
    });
  }
  each([&](int t, int v) {
    sums[t][v] = add_group(sums[t][v], dots[t][v], panel.scales[v], *inputs[t]);
  });
}

// Each group is put into L1 once, for up to kTokensPerUnpack tokens. `fill` writes one vector of a
// panel, given its first row and whether this is the first pass over it.
template <int Limit, typename Fill>
MOEJAX_INLINE void multiply_panels(const Product& product, int zero, Fill fill) {
  const int tiles = ceil_div(product.rows, kTileRows);
  const int per_pass =
      ceil_div(product.operand_count, ceil_div(product.operand_count, kTokensPerUnpack));
  Panel panel;
  panel.zero = zero;
  F32 sums[kTokensPerUnpack][kBlockVectors];
  for (int first_tile = 0; first_tile < tiles; first_tile += kBlockTiles) {
    for (int first = 0; first < product.operand_count; first += per_pass) {
      const Operand* operands = product.operands + first;
      const int count = smaller(per_pass, product.operand_count - first);
      std::memset(sums, 0, count * sizeof sums[0]);
      for (panel.group = 0; panel.group < product.groups; ++panel.group) {
        for (int v = 0; v < kBlockVectors; ++v) {
          // Past the last tile the block repeats it, and emit drops those rows.
          const int tile = smaller(first_tile + v / kTileVectors, tiles - 1);
          fill(panel, v, tile * kTileRows + v % kTileVectors * kLanes, first == 0);
        }
        for (int t = 0; t < count; t += kBlockTokens) {
          with_constant<kBlockTokens>(smaller(kBlockTokens, count - t), [&]<int Tokens>() {
            // Outputs are scattered, so each is fetched while the last group is multiplied.
            for (int i = 0; panel.group == product.groups - 1 && i < Tokens * kBlockTiles; ++i) {
              const int row = product.first_row + (first_tile + i % kBlockTiles) * kTileRows;
              __builtin_prefetch(ahead(operands[t + i / kBlockTiles].output, row * 4), 1, 2);
            }
            multiply_panel<Limit, Tokens>(panel, operands + t, sums + t);
          });
        }
      }
      for (int t = 0; t < count; ++t) {
        for (int v = 0; v < kBlockVectors; ++v) {
          emit(product, operands[t], first_tile * kTileRows + v * kLanes, sums[t][v]);
        }
      }
    }
  }
}

// Prefill.
template <typename Decoder>
__attribute__((noinline)) void multiply_many(const Product& product, const Decoder decoder) {
  const int64_t size = ceil_div(product.rows, kTileRows) * product.tile_bytes;
  const int64_t header = scale_bytes(product.groups), next = kBlockTiles * product.tile_bytes;
  multiply_panels<Decoder::kLimit>(
      product, product.format->zero, [&](Panel& panel, int v, unsigned first_row, bool is_new) {
        const int64_t start = first_row / kTileRows * product.tile_bytes,
                      row = first_row % kTileRows;
        const int64_t codes = start + header + panel.group * Decoder::kGroupBytes;
        const int64_t scales = start + (panel.group * kTileRows + row) * 2;
        if (is_new && row == 0) {
          prefetch_lines<64, 2>(onward(product, scales + next, size));
          prefetch_lines<Decoder::kGroupBytes, 2>(onward(product, codes + next, size));
        }
        decoder.unpack(product.tiles + codes + row * 4, &panel.levels[0][v], kBlockVectors);
        panel.scales[v] = load_bfloat16(product.tiles + scales);
      });
}

inline void multiply(const Product& product) {
  with_decoder(*product.format, [&](const auto& decoder) {
    if (product.operand_count <= kFewTokens) {
      with_constant<kFewTokens>(product.operand_count,
                                [&]<int Tokens>() { multiply_few<Tokens>(product, decoder); });
    } else {
      multiply_many(product, decoder);
    }
  });
}

}  // namespace moejax::MOEJAX_ISA
