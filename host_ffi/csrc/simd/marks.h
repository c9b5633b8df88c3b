// Choosing an expert's neurons, and their activations once they are refined.
#pragma once

#include "rows.h"

namespace moejax::MOEJAX_ISA {

// models/neuron_errors.py has the formula.
inline int mark_neurons(Nonlinearity function, const float* gate_up, int width,
                        const uint16_t* factors, float energy, float bound, bool* marks) {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  const F32 limit = splat(function.limit), least = splat(bound > 0 ? bound * bound : 0.0f);
  I32 count{};
  for (int first = 0; first < width; first += kLanes) {
    const int left = smaller(kLanes, width - first);
    const auto factor = [&](int row) {
      if (left == kLanes) return F32(widen(factors + row * width + first) << 16);
      uint16_t last[kLanes] = {};
      std::memcpy(last, factors + row * width + first, left * sizeof last[0]);
      return F32(widen(last) << 16);
    };
    const F32 gate = min(limit, load_up_to(gate_up + first, left));
    const F32 up =
        max(-limit, min(limit, load_up_to(gate_up + width + first, left))) + function.offset;
    const F32 slope = fma(function.cubic * gate, gate, splat(function.slope));
    const F32 opened = 1.0f / (1.0f + exp(-slope * gate)), by_up = gate * opened;
    const F32 by_gate =
        up * fma(by_up * (1.0f - opened), 3.0f * slope - 2.0f * function.slope, opened);
    const F32 before = fma(by_gate * by_gate, factor(0), by_up * by_up * factor(1));
    const F32 squares = fma(by_up * up * (by_up * up), factor(2), before * energy);
    const I32 marked = (squares >= least) & (lane_numbers() < left) & 1;
    const Bytes bytes = __builtin_convertvector(marked, Bytes);
    left == kLanes ? store(marks + first, bytes) : void(std::memcpy(marks + first, &bytes, left));
    count += marked;
  }
  return sum_lanes(count);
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
  for (int first = 0; first < picked.count; first += kLanes) {
    const int count = smaller(kLanes, picked.count - first);
    float gates[kLanes] = {}, ups[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      float* const own = gate_up + picked.indices[first + i];
      gates[i] = own[0] + residuals[2 * (first + i)];
      ups[i] = own[width] + residuals[2 * (first + i) + 1];
      own[0] = 0;
    }
    store_up_to(output + first, activated(function, load(gates), load(ups)), count);
  }
}

}  // namespace moejax::MOEJAX_ISA
