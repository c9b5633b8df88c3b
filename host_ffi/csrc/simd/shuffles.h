// Moves values between lanes. A block is 16 bytes, within which every instruction set moves fast.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

// Element i of the result is element `Source(i)` of `a` followed by `b`.
template <typename Element, auto Source>
MOEJAX_INLINE U32 shuffle(U32 a, U32 b) {
  typedef Element Vector __attribute__((vector_size(sizeof(U32))));
  return [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
#if defined(__clang__)
    return U32(__builtin_shufflevector(Vector(a), Vector(b), Source(I)...));
#else
    return U32(__builtin_shuffle(Vector(a), Vector(b), Vector{Element(Source(I))...}));
#endif
  }(std::make_integer_sequence<int, sizeof(U32) / sizeof(Element)>{});
}

template <int Size, int Half>
constexpr int zipped(int i) {
  constexpr int kBlock = 16 / Size;
  return i % 2 * (kLanes * 4 / Size) + i / kBlock * kBlock + Half * kBlock / 2 + i % kBlock / 2;
}

// Alternates the elements of `a` and `b`: those of each block's first half, and of its second.
template <typename Element>
MOEJAX_INLINE void zip(U32& a, U32& b) {
  const U32 first = shuffle<Element, zipped<sizeof(Element), 0>>(a, b);
  b = shuffle<Element, zipped<sizeof(Element), 1>>(a, b);
  a = first;
}

// Of four vectors, each block gives its n-th quarter to vector n, where their elements alternate.
template <typename Element, typename Pair>
MOEJAX_INLINE void interleave(U32* v) {
  zip<Element>(v[0], v[1]), zip<Element>(v[2], v[3]);
  zip<Pair>(v[0], v[2]), zip<Pair>(v[1], v[3]);
  const U32 third = v[1];
  v[1] = v[2], v[2] = third;
}

MOEJAX_INLINE void interleave_bytes(U32 (&v)[4]) { interleave<uint8_t, uint16_t>(v); }

// Calls body.operator()<Distance>() for each bit of a lane's number that tells blocks apart.
template <typename Body>
MOEJAX_INLINE void across_blocks([[maybe_unused]] Body body) {
  if constexpr (kLanes > 4) body.template operator()<4>();
  if constexpr (kLanes > 8) body.template operator()<8>();
}

// The even blocks of two vectors, or the odd ones.
template <int Odd>
constexpr int alternate_block(int i) {
  return (i / 4 * 2 + Odd) * 4 + i % 4;
}

MOEJAX_INLINE void transpose(U32 (&v)[kLanes]) {
  unroll<kLanes / 4>(
      [&]<int I>() __attribute__((always_inline)) { interleave<uint32_t, uint64_t>(v + 4 * I); });
  across_blocks([&]<int Distance>() __attribute__((always_inline)) {
    unroll<kLanes>([&]<int I>() __attribute__((always_inline)) {
      if constexpr (!(I & Distance)) {
        const U32 even = shuffle<uint32_t, alternate_block<0>>(v[I], v[I + Distance]);
        v[I + Distance] = shuffle<uint32_t, alternate_block<1>>(v[I], v[I + Distance]);
        v[I] = even;
      }
    });
  });
}

template <int Lane>
constexpr int lane_of_block(int i) {
  return i / 4 * 4 + Lane;
}

// Fills each block with one of its lanes.
template <int Lane>
MOEJAX_INLINE F32 spread(F32 v) {
  return F32(shuffle<uint32_t, lane_of_block<Lane>>(U32(v), U32(v)));
}

constexpr int block_before(int i) { return i + kLanes - 4; }

// Moves each block of `v` to the next place. The last of `earlier` comes in.
MOEJAX_INLINE U32 next_block(U32 earlier, U32 v) {
  return shuffle<uint32_t, block_before>(earlier, v);
}

}  // namespace moejax::MOEJAX_ISA
