// Attention over one page of the cache. A query's result does not depend on the queries beside it.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

constexpr int kQueryBlock = 4;
constexpr int kAttendVectors = kLanes == 8 ? 2 : 4;
static_assert(kAttendVectors * kLanes % 16 == 0, "keys are stored in blocks of 16 positions");

// Saturates: an infinity in the cache would poison every later token.
inline void store_halves(const float* input, int width, uint16_t* output) {
  for (int column = 0; column < width; column += kLanes) {
    const F32 x = min(splat(65504.0f), max(splat(-65504.0f), load(input + column)));
    store(output + column, to_halves(x));
  }
}

template <int Queries>
MOEJAX_INLINE void score(const PageAttention& job, int first, int visible, float (*scores)[kPage]) {
  const int width = job.width;
  const float* queries = job.queries + first * width;
  for (int start = 0; start < visible; start += kAttendVectors * kLanes) {
    const uint16_t* keys = job.page + start * width;
    F32 sums[Queries][kAttendVectors] = {};
    for (int d = 0; d < width; ++d) {
      // The values of these positions are read next.
      const uint16_t* values = keys + kPage * width + d * kAttendVectors * kLanes;
      if (first == 0) {
        for (int i = 0; i < kAttendVectors * kLanes; i += 32) __builtin_prefetch(values + i, 0, 2);
      }
#pragma GCC unroll 4
      for (int v = 0; v < kAttendVectors; ++v) {
        const F32 key = load_halves(keys + (v * kLanes / 16 * width + d) * 16 + v * kLanes % 16);
#pragma GCC unroll 4
        for (int q = 0; q < Queries; ++q) {
          sums[q][v] = fma(key, splat(queries[q * width + d]), sums[q][v]);
        }
      }
    }
    for (int q = 0; q < Queries; ++q) {
      for (int v = 0; v < kAttendVectors; ++v) store(scores[q] + start + v * kLanes, sums[q][v]);
    }
  }
}

// Turns the first `visible` scores into weights, and the rest up to `used` into zeros.
MOEJAX_INLINE void exponentiate(float* scores, int visible, int used, PartialAttention& result) {
  const F32 hidden = splat(-__builtin_inff());
  F32 peaks = hidden, totals{};
  for (int start = 0; start < used; start += kLanes) {
    const F32 masked = lane_numbers() + start < visible ? load(scores + start) : hidden;
    store(scores + start, masked);
    peaks = max(peaks, masked);
  }
  result.maximum = max_lanes(peaks);
  for (int start = 0; start < used; start += kLanes) {
    const F32 weights = exp(load(scores + start) - result.maximum);
    store(scores + start, weights);
    totals += weights;
  }
  result.total = sum_lanes(totals);
}

template <int Queries, int Vectors>
MOEJAX_INLINE void mix_values(const PageAttention& job, int first, int visible, int column,
                              const float (*weights)[kPage]) {
  F32 sums[Queries][Vectors] = {};
  for (int position = 0; position < visible; ++position) {
    const int offset = position * job.width + column;
    if (first == 0) {
      for (int i = 0; i < Vectors * kLanes; i += 32) {
        __builtin_prefetch(job.upcoming + offset + i, 0, 2);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const F32 value = load_halves(job.page + kPage * job.width + offset + v * kLanes);
#pragma GCC unroll 4
      for (int q = 0; q < Queries; ++q) {
        sums[q][v] = fma(value, splat(weights[q][position]), sums[q][v]);
      }
    }
  }
  for (int q = 0; q < Queries; ++q) {
    float* output = job.results[first + q].values + column;
    for (int v = 0; v < Vectors; ++v) store(output + v * kLanes, sums[q][v]);
  }
}

template <int Queries>
void attend_block(const PageAttention& job, int first) {
  int visible = 0;
  for (int q = 0; q < Queries; ++q) visible = max(visible, job.visible[first + q]);
  alignas(64) float scores[Queries][kPage];
  score<Queries>(job, first, visible, scores);
  for (int q = 0; q < Queries; ++q) {
    exponentiate(scores[q], job.visible[first + q], visible, job.results[first + q]);
  }
  int column = 0;
  for (; column + kAttendVectors * kLanes <= job.width; column += kAttendVectors * kLanes) {
    mix_values<Queries, kAttendVectors>(job, first, visible, column, scores);
  }
  for (; column < job.width; column += kLanes) {
    mix_values<Queries, 1>(job, first, visible, column, scores);
  }
}

inline void attend_page(const PageAttention& job) {
  for (int first = 0; first < job.count; first += kQueryBlock) {
    with_constant<kQueryBlock>(smaller(kQueryBlock, job.count - first),
                               [&]<int Queries>() { attend_block<Queries>(job, first); });
  }
}

inline void merge_attention(const PartialAttention& part, int width, PartialAttention& whole) {
  const bool higher = part.maximum > whole.maximum;
  const float decay = exp(splat(-__builtin_fabsf(part.maximum - whole.maximum)))[0];
  const float kept = higher ? decay : 1.0f, added = higher ? 1.0f : decay;
  for (int column = 0; column < width; column += kLanes) {
    const F32 values = load(whole.values + column) * kept;
    store(whole.values + column, fma(load(part.values + column), splat(added), values));
  }
  whole.total = whole.total * kept + part.total * added;
  if (higher) whole.maximum = part.maximum;
}

}  // namespace moejax::MOEJAX_ISA
