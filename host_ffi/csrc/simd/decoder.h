// The one decoder of packed weights: from a group's bit streams to vectors of byte levels.
#pragma once

#include "rows.h"

namespace moejax::MOEJAX_ISA {

// A step yields one level from each of the four quarters of a group, for every row.
constexpr int kSteps = kGroup / 4;

// The four bits of each stream that end with step `Step`. Line n of a plane holds byte n of every
// stream, and a quarter's stream continues the one before it.
template <int HalfBits, int Step>
MOEJAX_INLINE U32 window(const uint8_t* plane) {
  constexpr int kFirstBit = (Step + 1) * HalfBits / 2 - 4;
  constexpr int kLine = kFirstBit >> 3, kShift = kFirstBit & 7;
  constexpr uint32_t kNibbles = 0x0f0f0f0f;
  U32 low;
  if constexpr (kLine < 0) {
    low = load<U32>(plane + (2 * HalfBits - 1) * 64) << (8 - kShift);
  } else {
    low = load<U32>(plane + kLine * 64) >> kShift;
  }
  if constexpr (kShift <= 4) return low & kNibbles;
  constexpr uint32_t kFromLow = (0xffu >> kShift) * 0x01010101u;
  const U32 high = load<U32>(plane + (kLine + 1) * 64) << (8 - kShift);
  return (low & kFromLow) | (high & (kNibbles & ~kFromLow));
}

template <int Layout>
struct Decoder {
  static constexpr int kFirst = kLayouts[Layout][0], kSecond = kLayouts[Layout][1];
  static constexpr int kLimit = level_limit(kFirst, kSecond);
  static constexpr int kGroupBytes = code_bytes(kFirst + kSecond);

  U32 tables[2][2];

  MOEJAX_INLINE explicit Decoder(const Format& format) {
    for (int plane = 0; plane < 2; ++plane) {
      for (int parity = 0; parity < 2; ++parity) {
        tables[plane][parity] = load_table(format.tables[plane][parity]);
      }
    }
  }

  // `codes` points into a group's first line, at the first row wanted.
  template <int Step>
  MOEJAX_INLINE U32 levels(const uint8_t* codes) const {
    U32 sum = lookup(tables[0][Step % 2], window<kFirst, Step>(codes));
    if constexpr (kSecond > 0) {
      // No byte carries: the format's levels are within kLimit.
      sum += lookup(tables[1][Step % 2], window<kSecond, Step>(codes + code_bytes(kFirst)));
    }
    return sum;
  }

  // Writes every step's levels, `stride` vectors apart.
  __attribute__((noinline)) void unpack(const uint8_t* __restrict codes, U32* __restrict output,
                                        int stride) const {
    unroll<kSteps>([&]<int Step>() __attribute__((always_inline)) {
      output[Step * stride] = levels<Step>(codes);
    });
  }
};

template <typename Body>
MOEJAX_INLINE void with_decoder(const Format& format, Body body) {
  with_constant<kLayoutCount>(format.layout + 1, [&]<int N>() { body(Decoder<N - 1>(format)); });
}

inline void decode_row(const Format& format, const uint8_t* tile, int row, int width,
                       float* output) {
  const int groups = ceil_div(width, kGroup), vector = row / kLanes, lane = row % kLanes;
  for (int group = 0; group < groups; ++group) {
    U32 levels[kSteps];
    with_decoder(format, [&](const auto& decoder) {
      const uint8_t* codes = tile + scale_bytes(groups) + group * decoder.kGroupBytes;
      decoder.unpack(codes + vector * sizeof(U32), levels, 1);
    });
    F32 x[kGroupVectors];
    for (int column = 0; column < kGroup; ++column) {
      const int level = (levels[column % kSteps][lane] >> (column / kSteps * 8)) & 0xff;
      x[column / kLanes][column % kLanes] = level - format.zero;
    }
    hadamard(x);
    flip_signs(x);
    const float scale = load_bfloat16(tile + (group * kTileRows + vector * kLanes) * 2)[lane];
    for (int v = 0; v < kGroupVectors; ++v) {
      const int column = smaller(group * kGroup + v * kLanes, width);
      store_up_to(output + column, x[v] * (scale * kRotationGain), width - column);
    }
  }
}

}  // namespace moejax::MOEJAX_ISA
