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

inline void pool(const Pooling& job) {
  struct Sums {
    F32 peak, total, mixed;
  };
  const Sums empty{splat(kNothing), F32{}, F32{}};
  for (int i = 0; i < job.count; ++i) {
    const int64_t token = job.tokens[i];
    const int position = job.positions[token];
    const bool begins = position % job.block == 0;
    for (int column = job.first; column < job.end; column += kLanes) {
      const int left = job.end - column;
      const auto kept = [&](int64_t channel) {
        const float* at = job.state + channel;
        return Sums{load_up_to(at, left), load_up_to(at + job.state_width, left),
                    load_up_to(at + 2 * job.state_width, left)};
      };
      const auto advance = [&](const Sums& sums, int64_t channel) {
        const F32 logit = load_up_to(job.logits + token * job.channels + channel, left);
        const F32 value = load_up_to(job.values + token * job.channels + channel, left);
        const F32 lower = exp(-abs(logit - sums.peak));
        const F32 old = logit > sums.peak ? lower : splat(1.0f);
        const F32 added = logit > sums.peak ? splat(1.0f) : lower;
        const F32 total = fma(sums.total, old, added), mixed = fma(sums.mixed, old, value * added);
        store_up_to(job.state + channel, max(logit, sums.peak), left);
        store_up_to(job.state + job.state_width + channel, total, left);
        store_up_to(job.state + 2 * job.state_width + channel, mixed, left);
        return mixed / total;
      };
      const bool inherits = job.half && position > 0;
      const Sums own = !begins ? kept(job.half + column) : inherits ? kept(column) : empty;
      store_up_to(job.outputs + token * (job.channels - job.half) + column,
                  advance(own, job.half + column), left);
      if (job.half) advance(begins ? empty : kept(column), column);
    }
  }
}

// Less is beneath a float's precision, and would make denormals, which threads treat unequally.
MOEJAX_INLINE F32 flushed(F32 decay) { return decay < 0x1p-60f ? F32{} : decay; }

// A strip stays in the first-level cache for all of its tokens.
template <bool ByRow>
void advance_strip(const DeltaStrip& job) {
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
    const F32 decay = ByRow ? splat(1.0f) : flushed(splat(job.decays[token * job.heads]));
    const float* probe = key;  // What recalls from the state as it was before its decay.
    if constexpr (ByRow) {
      const int64_t stride = int64_t{job.heads} * job.key_dim;
      for (int row = 0; row < job.key_dim; row += kLanes) {
        const int left = job.key_dim - row;
        const float* given = job.decays + token * stride + row;
        __builtin_prefetch(ahead(given, stride * sizeof(float)));
        const F32 decays = flushed(load_up_to(given, left));
        store_up_to(job.scratch + row, decays, left);
        store_up_to(job.scratch + job.key_dim + row, decays * load_up_to(key + row, left), left);
      }
      probe = job.scratch + job.key_dim;
    }

    Sums recalled = {}, read = {};
    each_row([&](int row, int way) __attribute__((always_inline)) {
      for (int v = 0; v < kVectors; ++v) {
        recalled[way][v] =
            fma(load(state + row * kStrip + v * kLanes), splat(probe[row]), recalled[way][v]);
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
      const F32 kept = ByRow ? splat(job.scratch[row]) : decay;
      for (int v = 0; v < kVectors; ++v) {
        float* cell = state + row * kStrip + v * kLanes;
        const F32 updated = fma(k, change[v], load(cell) * kept);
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

inline void delta_rule(const DeltaStrip& job) {
  job.scratch ? advance_strip<true>(job) : advance_strip<false>(job);
}

}  // namespace moejax::MOEJAX_ISA
