// Kernels over one token's row of floats: rotation, rounding, norms and the activation.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr float kRotationGain = 0.08838834764831845f;  // 1 / sqrt(kGroup)

// Input i of a group is negated where bit i is set. moejax.resplit.rotation has the same bits.
constexpr uint32_t kSigns[] = {0x85a308d3, 0x243f6a88, 0x03707344, 0x13198a2e};

MOEJAX_INLINE void flip_signs(F32 (&x)[kGroupVectors]) {
  for (int v = 0; v < kGroupVectors; ++v) {
    const U32 bits = (U32{} + kSigns[v * kLanes / 32]) >> U32(lane_numbers() + v * kLanes % 32);
    x[v] = F32(U32(x[v]) ^ (bits << 31));
  }
}

// The Walsh-Hadamard transform, without its gain.
MOEJAX_INLINE void hadamard(F32 (&x)[kGroupVectors]) {
  unroll<__builtin_ctz(kLanes)>([&]<int Bit>() {
    const U32 negate = U32(lane_numbers() >> Bit) << 31;
    for (F32& v : x) v = exchange<1 << Bit>(v) + F32(U32(v) ^ negate);
  });
  unroll<__builtin_ctz(kGroupVectors)>([&]<int Bit>() {
#pragma GCC unroll 32
    for (int low = 0; low < kGroupVectors; ++low) {
      if (low & (1 << Bit)) continue;
      const F32 a = x[low], b = x[low | 1 << Bit];
      x[low] = a + b;
      x[low | 1 << Bit] = a - b;
    }
  });
}

// Writes the group that starts at `start` of a row of `width`.
MOEJAX_INLINE void store_unrotated(F32 (&x)[kGroupVectors], float scale, int start, int width,
                                   float* output) {
  hadamard(x);
  flip_signs(x);
  for (int v = 0; v < kGroupVectors; ++v) {
    const int column = smaller(start + v * kLanes, width);
    store_up_to(output + column, x[v] * (scale * kRotationGain), width - column);
  }
}

template <int Peak = 127>
MOEJAX_INLINE void quantize_group(F32 (&x)[kGroupVectors], Activations& output) {
  flip_signs(x);
  hadamard(x);
  F32 peaks{};
  for (F32 v : x) peaks = max(peaks, abs(v));
  const float peak = max_lanes(peaks);
  const float inverse = peak > 1e-30f ? Peak / peak : 0.0f;
  constexpr int kQuarter = kGroupVectors / 4;
  I32 sum{};
  for (int v = 0; v < kQuarter; ++v) {
    U32 bytes{};
    for (int quarter = 0; quarter < 4; ++quarter) {
      const I32 code = (round_to_int(x[quarter * kQuarter + v] * inverse) << 24) >> 24;
      sum += code;
      bytes |= (U32(code) & 0xffu) << (8 * quarter);
    }
    store(output.codes + v * kLanes, bytes);
  }
  output.scale = peak * (kRotationGain / Peak);
  output.sum = sum_lanes(sum);
}

template <int Peak>
void quantize(const float* input, int width, Activations* output) {
  for (int start = 0; start < width; start += kGroup) {
    F32 x[kGroupVectors];
    for (int v = 0; v < kGroupVectors; ++v) {
      const int column = smaller(start + v * kLanes, width);
      x[v] = load_up_to(input + column, width - column);
    }
    quantize_group<Peak>(x, *output++);
  }
}

// Some vectors of neurons, on the way to their activations.
template <int Vectors = kAbreast>
struct Neurons {
  // Loads at most `count`, and zeros for the others.
  MOEJAX_INLINE Neurons(const Nonlinearity& function, const float* gates, const float* ups,
                        int count) {
    const F32 limit = splat(function.limit);
    for_each<Vectors>([&](int v) {
      const int place = smaller(v * kLanes, count);
      gate[v] = min(limit, load_up_to(gates + place, count - place));
      up[v] = max(-limit, min(limit, load_up_to(ups + place, count - place))) + function.offset;
      slope[v] = fma(function.cubic * gate[v], gate[v], splat(function.slope));
      odds[v] = -slope[v] * gate[v];
    });
    exp_each(odds);
  }

  MOEJAX_INLINE F32 activation(int v) const { return gate[v] / (1.0f + odds[v]) * up[v]; }

  static constexpr int kCount = Vectors * kLanes;
  F32 gate[Vectors], up[Vectors], slope[Vectors], odds[Vectors];
};

// Calls body(first, count) for each kCount neurons of a row that holds gate, then up.
template <typename Body>
MOEJAX_INLINE void for_neurons(const float* gate_up, int width, int first, int end, Body body) {
  for (; first + Neurons<>::kCount <= end; first += Neurons<>::kCount) {
    for (int line = 0; line < Neurons<>::kCount; line += 16) {
      // In prefill the next row comes next, from memory.
      __builtin_prefetch(ahead(gate_up + first + line, 2 * width * sizeof(float)));
      __builtin_prefetch(ahead(gate_up + first + line, 3 * width * sizeof(float)));
    }
    body(first, Neurons<>::kCount);
  }
  if (first < end) body(first, end - first);
}

inline float activate(Nonlinearity function, const float* gate_up, int width, Activations* output) {
  F32 squares{};
  for (int start = 0; start < width; start += kGroup) {
    F32 x[kGroupVectors];
    const int end = smaller(start + kGroup, width);
    if (end < start + kGroup) std::memset(x, 0, sizeof x);
    for_neurons(
        gate_up, width, start, end, [&](int first, int count) __attribute__((always_inline)) {
          const Neurons<> neurons(function, gate_up + first, gate_up + width + first, count);
          for_each<kAbreast>([&](int v) {
            const F32 own = x[(first - start) / kLanes + v] = neurons.activation(v);
            squares = fma(own, own, squares);
          });
        });
    if (output) quantize_group(x, *output++);
  }
  return __builtin_sqrtf(sum_lanes(squares));
}

// Dot products of `input` with Rows consecutive rows. Each row's sum has one order.
template <int Rows>
MOEJAX_INLINE void dot_rows(const float* matrix, int width, const float* input, float* output) {
  F32 sums[Rows] = {};
  int column = 0;
  for (; column + kLanes <= width; column += kLanes) {
    const F32 x = load(input + column);
    for (int r = 0; r < Rows; ++r) sums[r] = fma(load(matrix + r * width + column), x, sums[r]);
  }
  const F32 x = load_up_to(input + column, width - column);
  for (int r = 0; r < Rows; ++r) {
    output[r] = sum_lanes(fma(load_up_to(matrix + r * width + column, width - column), x, sums[r]));
  }
}

inline void multiply_floats(const float* matrix, int rows, int width, const float* input,
                            float* output) {
  int64_t row = 0;
  for (; row + 8 <= rows; row += 8) dot_rows<8>(matrix + row * width, width, input, output + row);
  for (; row + 4 <= rows; row += 4) dot_rows<4>(matrix + row * width, width, input, output + row);
  for (; row < rows; ++row) dot_rows<1>(matrix + row * width, width, input, output + row);
}

// A span of the inputs stays in the first-level cache while the rows pass by, three at a time.
template <int Tokens>
void dot_block(const float* matrix, int rows, int64_t width, const float* inputs, float* outputs,
               int64_t stride) {
  constexpr int kSpan = 1024, kRows = 3;
  static_assert(kFloatRows % kRows == 0);
  F32 totals[kFloatRows][Tokens] = {};
  const int whole = width / kLanes * kLanes;
  for (int start = 0; start < whole; start += kSpan) {
    for (int row = 0; row < rows; row += kRows) {
      const float* own[kRows];
      for (int r = 0; r < kRows; ++r) own[r] = matrix + smaller(row + r, rows - 1) * width;
      F32 sums[kRows][Tokens];
      const auto each = [](auto body) __attribute__((always_inline)) {
        unroll<kRows * Tokens>([&]<int I>()
                                   __attribute__((always_inline)) { body(I % kRows, I / kRows); });
      };
      each([&](int r, int t) { sums[r][t] = totals[row + r][t]; });
      for (int64_t column = start, end = smaller(whole, start + kSpan); column < end;
           column += kLanes) {
        each([&](int r, int t) {
          sums[r][t] = fma(load(own[r] + column), load(inputs + t * width + column), sums[r][t]);
        });
      }
      each([&](int r, int t) { totals[row + r][t] = sums[r][t]; });
    }
  }
  for (int t = 0; t < Tokens; ++t) {
    const F32 x = load_up_to(inputs + t * width + whole, width - whole);
    for (int row = 0; row < rows; ++row) {
      const F32 last = load_up_to(matrix + row * width + whole, width - whole);
      outputs[t * stride + row] = sum_lanes(fma(last, x, totals[row][t]));
    }
  }
}

inline void multiply_float_block(const float* matrix, int rows, int width, const float* inputs,
                                 int tokens, float* outputs, int stride) {
  with_constant<kFloatTokens>(tokens, [&]<int Tokens>() {
    dot_block<Tokens>(matrix, rows, width, inputs, outputs, stride);
  });
}

inline float rms_norm(const float* input, const float* gains, int width, float epsilon,
                      float* output) {
  float squares;
  dot_rows<1>(input, width, input, &squares);
  const float inverse = 1.0f / __builtin_sqrtf(squares / width + epsilon);
  for (int column = 0; column < width; column += kLanes) {
    const int left = width - column;
    const F32 x = load_up_to(input + column, left) * inverse;
    store_up_to(output + column, x * load_up_to(gains + column, left), left);
  }
  return __builtin_sqrtf(squares);
}

}  // namespace moejax::MOEJAX_ISA
