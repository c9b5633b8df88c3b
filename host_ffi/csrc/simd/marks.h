// Choosing an expert's neurons, and their activations once they are refined.
#pragma once

#include "rows.h"

namespace moejax::MOEJAX_ISA {

// models/neuron_errors.py has the formula.
inline int mark_neurons(Nonlinearity function, const float* gate_up, int width,
                        const uint16_t* factors, float energy, float bound, bool* marks) {
  const F32 least = splat(bound > 0 ? bound * bound : 0.0f);
  I32 total{};
  for_neurons(gate_up, width, 0, width, [&](int first, int count) __attribute__((always_inline)) {
    const Neurons<> own(function, gate_up + first, gate_up + width + first, count);
    int32_t marked[Neurons<>::kCount];
    for_each<kAbreast>([&](int v) {
      const int place = first + v * kLanes, left = count - v * kLanes;
      const auto factor = [&](int row) {
        if (left >= kLanes) return F32(widen(factors + row * width + place) << 16);
        uint16_t last[kLanes] = {};
        if (left > 0) std::memcpy(last, factors + row * width + place, left * sizeof last[0]);
        return F32(widen(last) << 16);
      };
      const F32 opened = 1.0f / (1.0f + own.odds[v]), by_up = own.gate[v] * opened, up = own.up[v];
      const F32 by_gate =
          up * fma(by_up * (1.0f - opened), 3.0f * own.slope[v] - 2.0f * function.slope, opened);
      const F32 before = fma(by_gate * by_gate, factor(0), by_up * by_up * factor(1));
      const F32 squares = fma(by_up * up * (by_up * up), factor(2), before * energy);
      const I32 ones = (squares >= least) & (lane_numbers() < left) & 1;
      store(marked + v * kLanes, ones);
      total += ones;
    });
#pragma GCC unroll 1  // It is then vectorised, which a conversion of the vectors is not.
    for (int i = 0; i < count; ++i) reinterpret_cast<uint8_t*>(marks)[first + i] = marked[i];
  });
  return sum_lanes(total);
}

inline int list_marked(const bool* marks, int size, int first, int32_t* indices) {
  int count = 0, start = 0;
  for (; start + 64 <= size; start += 64) {
    uint64_t bits = 0;
    for (int i = 0; i < 64; i += 8) {
      // The product has the low bit of each byte in its top byte.
      bits |=
          (load<uint64_t>(marks + start + i) & 0x0101010101010101) * 0x0102040810204080 >> 56 << i;
    }
    for (; bits; bits &= bits - 1) indices[count++] = first + start + __builtin_ctzll(bits);
  }
  for (; start < size; ++start) {
    if (marks[start]) indices[count++] = first + start;
  }
  return count;
}

inline void refine_activations(Nonlinearity function, const Picked& picked, const float* residuals,
                               int width, float* gate_up, float* output) {
  constexpr int kVectors = 16 / kLanes;  // In prefill, a call has few neurons.
  using Few = Neurons<kVectors>;
  for (int first = 0; first < picked.count; first += Few::kCount) {
    const int count = smaller(Few::kCount, picked.count - first);
    float gates[Few::kCount] = {}, ups[Few::kCount] = {};
    for (int i = 0; i < count; ++i) {
      float* const own = gate_up + picked.indices[first + i];
      gates[i] = own[0] + residuals[2 * (first + i)];
      ups[i] = own[width] + residuals[2 * (first + i) + 1];
      own[0] = 0;
    }
    const Few neurons(function, gates, ups, Few::kCount);
    for_each<kVectors>([&](int v) { store(gates + v * kLanes, neurons.activation(v)); });
    std::memcpy(output + first, gates, count * sizeof(float));
  }
}

}  // namespace moejax::MOEJAX_ISA
