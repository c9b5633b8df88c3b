// The one decoder of packed weights: from a group's bit streams to vectors of byte levels.
#pragma once

#include "rows.h"

namespace moejax::MOEJAX_ISA {

// A step yields one level from each of the four quarters of a group, for every row.
constexpr int kSteps = kGroup / 4;

// A step's level in one plane, for each stream. Line n of a plane holds byte n of every stream, and
// a quarter's stream continues the one before it. That is in the previous byte or, if the plane is
// `Preceded`, at the same place of a line before its first.
template <int HalfBits, int Step, bool Preceded>
MOEJAX_INLINE U32 plane_levels(const uint8_t* plane, const Tables& tables) {
  constexpr int kFirstBit = (Step + 1) * HalfBits / 2 - 4;
  constexpr int kLine = kFirstBit >> 3, kShift = kFirstBit & 7;
#if defined(MOEJAX_WIDE_LOOKUP)
  // Six bits hold the window and two that the table ignores, so nothing is masked. A window across
  // two bytes lies in the top three bits of one and the low three of the next.
  constexpr auto window = [](uint32_t i) {
    if (kShift <= 4) return i >> (kShift <= 2 ? kShift : kShift - 2) & 15;
    return (i >> 3 | i << 3) >> (kShift <= 4 ? 0 : kShift - 5) & 15;
  };
  constexpr U32 kWindows = [&]<uint32_t... I>(std::integer_sequence<uint32_t, I...>) {
    return U32{(window(4 * I) | window(4 * I + 1) << 8 | window(4 * I + 2) << 16 |
                window(4 * I + 3) << 24)...};
  }(std::make_integer_sequence<uint32_t, kLanes>{});
  U32 bits = kLine < 0 && !Preceded ? load<U32>(plane + (2 * HalfBits - 1) * 64) << 6
                                    : load<U32>(plane + kLine * 64) >> (kShift <= 2 ? 0 : 2);
  if constexpr (kShift > 4) bits ^= (bits ^ load<U32>(plane + (kLine + 1) * 64)) & 0x07070707u;
  return wide_lookup(lookup(load_table(tables[0][Step % 2]), kWindows), bits);
#else
  const auto nibbles = [](U32 bits) { return settled(bits & 0x0f0f0f0fu); };
  if constexpr (kShift <= 4) {
    return lookup(load_table(tables[0][Step % 2]),
                  nibbles(load<U32>(plane + kLine * 64) >> kShift));
  } else {
    // A window across two bytes takes its bits where they lie in the nibbles on either side, which
    // its neighbours need anyway, and a table whose entries are reordered to match.
    constexpr int kLater = kShift - 4;
    constexpr uint32_t kFromLater = ((1u << kLater) - 1) * 0x01010101u;
    const U32 earlier =
        nibbles(kLine < 0 && !Preceded ? load<U32>(plane + (2 * HalfBits - 1) * 64) << 4
                                       : load<U32>(plane + kLine * 64) >> 4);
    const U32 later = nibbles(load<U32>(plane + (kLine + 1) * 64));
    return lookup(load_table(tables[kLater][Step % 2]), earlier ^ ((earlier ^ later) & kFromLater));
  }
#endif
}

template <int Layout>
struct Decoder {
  static constexpr int kFirst = kLayouts[Layout][0], kSecond = kLayouts[Layout][1];
  static constexpr int kLimit = level_limit(kFirst, kSecond);
  static constexpr int kGroupBytes = code_bytes(kFirst + kSecond);

  const Format& format;

  // `codes` points into a group's first line, at the first row wanted.
  template <int Step, bool Preceded = false>
  MOEJAX_INLINE U32 levels(const uint8_t* codes) const {
    U32 sum = plane_levels<kFirst, Step, Preceded>(codes, format.tables[0]);
    if constexpr (kSecond > 0) {
      // No byte carries: the format's levels are within kLimit.
      sum += plane_levels<kSecond, Step, Preceded>(codes + code_bytes(kFirst) + 64 * Preceded,
                                                   format.tables[1]);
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
  with_constant<kLayoutCount>(format.layout + 1, [&]<int N>() { body(Decoder<N - 1>{format}); });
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
    const float scale = load_bfloat16(tile + (group * kTileRows + vector * kLanes) * 2)[lane];
    store_unrotated(x, scale, group * kGroup, width, output);
  }
}

}  // namespace moejax::MOEJAX_ISA
