// Kernels over fixed-size state. Each takes one sequence's tokens in turn, and every value passes
// through memory as a float between two tokens, so it does not matter where a step ends.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

inline void convolve(const Convolving& job) {
  const int kept = job.taps - 1;
  for (int column = job.first; column < job.end; column += kLanes) {
    const int left = job.end - column;
    F32 weights[kMaxTaps], earlier[kMaxTaps];
    for (int tap = 0; tap < job.taps; ++tap) {
      weights[tap] = load_up_to(job.weights + tap * job.channels + column, left);
      if (tap < kept) earlier[tap] = load(job.state + tap * job.state_width + column);
    }
    for (int i = 0; i < job.count; ++i) {
      const int64_t at = job.tokens[i] * job.channels + column;
      earlier[kept] = load_up_to(job.inputs + at, left);
      F32 sum = earlier[kept] * weights[kept];
      for (int tap = 0; tap < kept; ++tap) {
        sum = fma(earlier[tap], weights[tap], sum);
        earlier[tap] = earlier[tap + 1];
      }
      store_up_to(job.outputs + at, sum / (1.0f + exp(-sum)), left);
    }
    for (int tap = 0; tap < kept; ++tap) {
      store(job.state + tap * job.state_width + column, earlier[tap]);
    }
  }
}

// A strip stays in the first-level cache for all of its tokens.
inline void delta_rule(const DeltaStrip& job) {
  constexpr int kVectors = kStrip / kLanes;
  constexpr int kWays =
      kVectors < 8 ? 8 / kVectors : 1;  // Enough sums to hide an addition's delay.
  using Sums = F32[kWays][kVectors];
  const auto each_row = [&](auto body) __attribute__((always_inline)) {
    int row = 0;
    for (; row + kWays <= job.key_dim; row += kWays) {
      unroll<kWays>([&]<int Way>() __attribute__((always_inline)) { body(row + Way, Way); });
    }
    for (; row < job.key_dim; ++row) body(row, 0);
  };
  const auto total = [](const Sums& sums, int v) __attribute__((always_inline)) {
    F32 sum = sums[0][v];
    for (int way = 1; way < kWays; ++way) sum += sums[way][v];
    return sum;
  };
  float* const state = job.state;
  for (int i = 0; i < job.count; ++i) {
    const int64_t token = job.tokens[i];
    const float *key = job.keys + token * job.key_stride, *query = key + job.key_dim;
    const float* values = job.values + token * job.value_stride;
    // Less is beneath a float's precision, and would make denormals, which threads treat unequally.
    const float given = job.decays[token * job.heads];
    const F32 decay = splat(given < 0x1p-60f ? 0.0f : given);

    Sums recalled = {}, read = {};
    each_row([&](int row, int way) __attribute__((always_inline)) {
      for (int v = 0; v < kVectors; ++v) {
        recalled[way][v] =
            fma(load(state + row * kStrip + v * kLanes), splat(key[row]), recalled[way][v]);
      }
    });
    F32 change[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      const int column = smaller(v * kLanes, job.columns);
      const F32 value = load_up_to(values + column, job.columns - column);
      change[v] = (value - decay * total(recalled, v)) * job.rates[token * job.heads];
    }
    each_row([&](int row, int way) __attribute__((always_inline)) {
      const F32 k = splat(key[row]), q = splat(query[row]);
      for (int v = 0; v < kVectors; ++v) {
        float* cell = state + row * kStrip + v * kLanes;
        const F32 updated = fma(k, change[v], load(cell) * decay);
        store(cell, updated);
        read[way][v] = fma(updated, q, read[way][v]);
      }
    });
    for (int v = 0; v * kLanes < job.columns; ++v) {
      store_up_to(job.outputs + token * job.output_stride + v * kLanes, total(read, v),
                  job.columns - v * kLanes);
    }
  }
}

}  // namespace moejax::MOEJAX_ISA
