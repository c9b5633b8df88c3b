// Vector arithmetic that is the same for every instruction set.
#pragma once

#include <utility>

#include "../kernels.h"
#include "traits.h"

namespace moejax::MOEJAX_ISA {

constexpr int kTileVectors = kTileRows / kLanes;

MOEJAX_INLINE int smaller(int a, int b) { return a < b ? a : b; }

// An address to prefetch, which unlike a pointer may lie outside any array.
MOEJAX_INLINE const void* ahead(const void* p, int64_t bytes) {
  return (const void*)(uintptr_t(p) + bytes);
}

// Calls body.operator()<0>() up to <Count - 1>.
template <int Count, typename Body>
MOEJAX_INLINE void unroll(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) __attribute__((always_inline)) {
    (body.template operator()<I>(), ...);
  }(std::make_integer_sequence<int, Count>{});
}

// The same for body(0) up to body(Count - 1).
template <int Count, typename Body>
MOEJAX_INLINE void for_each(Body body) {
  unroll<Count>([&]<int I>() __attribute__((always_inline, flatten)) { body(I); });
}

// Calls body.operator()<value>() for a value from 1 to Limit that is known only at run time.
template <int Limit, typename Body>
MOEJAX_INLINE void with_constant(int value, Body body) {
  unroll<Limit>([&]<int I>() __attribute__((always_inline)) {
    if (value == I + 1) body.template operator()<I + 1>();
  });
}

template <typename Vector = F32>
MOEJAX_INLINE Vector load(const void* p) {
  Vector v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <typename Vector>
MOEJAX_INLINE void store(void* p, Vector v) {
  std::memcpy(p, &v, sizeof v);
}

// Loads at most `count` floats, and zeros for the other lanes.
MOEJAX_INLINE F32 load_up_to(const float* p, int count) {
  if (count >= kLanes) return load(p);
  F32 v{};
  if (count > 0) std::memcpy(&v, p, count * sizeof(float));
  return v;
}

MOEJAX_INLINE void store_up_to(float* p, F32 v, int count) {
  if (count >= kLanes) return store(p, v);
  if (count > 0) std::memcpy(p, &v, count * sizeof(float));
}

MOEJAX_INLINE F32 splat(float x) { return x - F32{}; }
MOEJAX_INLINE I32 splat(int32_t x) { return x - I32{}; }
MOEJAX_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
MOEJAX_INLINE F32 load_bfloat16(const uint8_t* p) { return F32(widen((const uint16_t*)p) << 16); }
MOEJAX_INLINE F32 abs(F32 x) { return F32(U32(x) & 0x7fffffffu); }

// Both return `b` if either is NaN.
template <typename Vector>
MOEJAX_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}
template <typename Vector>
MOEJAX_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

MOEJAX_INLINE I32 lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return I32{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Exchanges each lane with the one whose number differs by the bit `Distance`.
template <int Distance, typename Vector>
MOEJAX_INLINE Vector exchange(Vector v) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Vector{v[I ^ Distance]...};
  }(std::make_integer_sequence<int, kLanes>{});
}

template <int Distance = kLanes / 2, typename Vector>
MOEJAX_INLINE auto sum_lanes(Vector v) {
  if constexpr (Distance == 0) {
    return +v[0];
  } else {
    return sum_lanes<Distance / 2>(v + exchange<Distance>(v));
  }
}

template <int Distance = kLanes / 2>
MOEJAX_INLINE float max_lanes(F32 v) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return max_lanes<Distance / 2>(max(v, exchange<Distance>(v)));
  }
}

// Adds the products of several vectors with the same inputs. Zen's ports are best used if the
// multiplications come together, and then the additions.
template <typename Dot, int Count, typename Vector>
MOEJAX_INLINE void add_each(I32 (&sums)[Count], const Vector (&vectors)[Count], I32 inputs) {
  if constexpr (requires { Dot::plus(inputs, inputs); }) {
    I32 terms[Count];
    for_each<Count>([&](int i) { keep_order(terms[i] = Dot::terms(vectors[i], inputs)); });
    for_each<Count>([&](int i) { keep_order(sums[i] = Dot::plus(sums[i], terms[i])); });
  } else {
    for_each<Count>([&](int i) { sums[i] = Dot::add(sums[i], vectors[i], inputs); });
  }
}

// Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits of a float.
constexpr float kRounder = 0x1.8p23f;
MOEJAX_INLINE I32 round_to_int(F32 x) { return I32(U32(x + kRounder) - U32(splat(kRounder))); }

// e^x to about 2e-7 relative; exactly 0 below -87, and saturating above 88. Each step waits for the
// one before, so a core is kept busy only if kAbreast vectors take the steps together.
constexpr int kAbreast = 4;
template <int Count>
MOEJAX_INLINE void exp_each(F32 (&x)[Count]) {
  F32 rest[Count], series[Count];
  I32 twos[Count];
  for_each<Count>([&](int i) { rest[i] = settled(min(splat(88.0f), max(splat(-87.0f), x[i]))); });
  for_each<Count>([&](int i) { twos[i] = settled(round_to_int(rest[i] * 1.44269504f)); });
  for_each<Count>([&](int i) {
    rest[i] = fma(to_float(twos[i]), splat(-0.693359375f), rest[i]);
    rest[i] = settled(fma(to_float(twos[i]), splat(2.12194440e-4f), rest[i]));
    series[i] = splat(1.0f / 720);
  });
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  for_each<6 * Count>([&](int i) {
    series[i % Count] = settled(fma(series[i % Count], rest[i % Count], splat(kTerms[i / Count])));
  });
  for_each<Count>(
      [&](int i) { x[i] = x[i] < -87.0f ? F32{} : series[i] * F32(U32(twos[i] + 127) << 23); });
}

MOEJAX_INLINE F32 exp(F32 x) {
  F32 one[] = {x};
  exp_each(one);
  return one[0];
}

MOEJAX_INLINE F32 sigmoid(F32 x) { return 1.0f / (1.0f + exp(-x)); }

}  // namespace moejax::MOEJAX_ISA
