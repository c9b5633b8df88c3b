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

// The positions that any of some queries sees.
MOEJAX_INLINE Visible seen_by(const PageAttention& job, int first, int count) {
  Visible seen{kPage, 0};
  for (const Visible* own = job.visible + first; own < job.visible + first + count; ++own) {
    if (own->first < own->end) seen = {min(seen.first, own->first), max(seen.end, own->end)};
  }
  return seen;
}

template <int Queries>
MOEJAX_INLINE void score(const PageAttention& job, int first, Visible seen,
                         float (*scores)[kPage]) {
  constexpr int kStep = kAttendVectors * kLanes;
  const int width = job.width;
  const float* queries = job.queries + first * width;
  for (int start = seen.first / kStep * kStep; start < seen.end; start += kStep) {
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

// Latent attention has many heads for one key, so its lanes hold queries rather than positions.
// That lets keys lie in rows, where they are the values too.
inline void score_latent(const PageAttention& job, Visible seen, float (*scores)[kPage]) {
  constexpr int kVectors = kLanes == 4 ? 4 : 2, kPositions = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
  const int width = job.width;
  alignas(64) float keys[kPositions][kMaxHeadDim];
  for (int start = seen.first; start < seen.end; start += kPositions) {
    for (int p = 0; p < kPositions; ++p) {
      const uint16_t* key = job.page + min(start + p, seen.end - 1) * width;
      for (int d = 0; d < width; d += kLanes) store(keys[p] + d, load_halves(key + d));
    }
    for (int first = 0; first < job.count; first += kVectors * kLanes) {
      const float* queries = job.queries + first * width;
      F32 sums[kPositions][kVectors] = {};
      for (int d = 0; d < width; ++d) {
        if (first == 0)
          __builtin_prefetch(
              ahead(job.page, 2 * kPositions * d + 2 * (start + kPositions) * width));
        unroll<kPositions * kVectors>([&]<int I>() __attribute__((always_inline)) {
          constexpr int p = I / kVectors, lane = I % kVectors * kLanes;
          F32& sum = sums[p][I % kVectors];
          sum =
              fma(load(queries + (lane / 16 * width + d) * 16 + lane % 16), splat(keys[p][d]), sum);
        });
      }
      alignas(64) float block[kPositions][kVectors * kLanes];
      unroll<kPositions * kVectors>([&]<int I>() __attribute__((always_inline)) {
        store(block[I / kVectors] + I % kVectors * kLanes, sums[I / kVectors][I % kVectors]);
      });
      for (int p = 0; p < min(kPositions, seen.end - start); ++p) {
        for (int q = 0; q < kVectors * kLanes; ++q) scores[first + q][start + p] = block[p][q];
      }
    }
  }
}

// Turns a query's `own` scores into weights, and the others that are `used` into zeros.
MOEJAX_INLINE void exponentiate(float* scores, Visible own, Visible used,
                                PartialAttention& result) {
  const F32 hidden = splat(-__builtin_inff());
  const int first = used.first / kLanes * kLanes;
  F32 peaks = hidden, totals{};
  for (int start = first; start < used.end; start += kLanes) {
    const I32 position = lane_numbers() + start;
    const F32 masked =
        (position >= own.first) & (position < own.end) ? load(scores + start) : hidden;
    store(scores + start, masked);
    peaks = max(peaks, masked);
  }
  result.maximum = max_lanes(peaks);
  for (int start = first; start < used.end; start += kLanes) {
    const F32 weights = exp(load(scores + start) - result.maximum);
    store(scores + start, weights);
    totals += weights;
  }
  result.total = sum_lanes(totals);
}

template <int Queries, int Vectors>
MOEJAX_INLINE void mix_values(const PageAttention& job, int first, Visible seen, int column,
                              const float (*weights)[kPage]) {
  F32 sums[Queries][Vectors] = {};
  for (int position = seen.first; position < seen.end; ++position) {
    const int offset = position * job.width + column;
    if (first == 0) {
      for (int i = 0; i < Vectors * kLanes; i += 32) {
        __builtin_prefetch(ahead(job.upcoming, 2 * (offset + i)), 0, 2);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const F32 value = load_halves(job.values + offset + v * kLanes);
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

// From the scores of some queries to their results.
template <int Queries>
void mix_block(const PageAttention& job, int first, Visible seen, float (*scores)[kPage]) {
  for (int q = 0; q < Queries; ++q) {
    exponentiate(scores[q], job.visible[first + q], seen, job.results[first + q]);
  }
  int column = 0;
  for (; column + kAttendVectors * kLanes <= job.value_width; column += kAttendVectors * kLanes) {
    mix_values<Queries, kAttendVectors>(job, first, seen, column, scores);
  }
  for (; column < job.value_width; column += kLanes) {
    mix_values<Queries, 1>(job, first, seen, column, scores);
  }
}

// Calls body.operator()<Queries>(first, seen) for each block of the queries that see the page.
// Those are consecutive, since positions ascend.
template <typename Body>
MOEJAX_INLINE void for_each_block(const PageAttention& job, Body body) {
  int first = 0, end = job.count;
  while (first < end && job.visible[first].first >= job.visible[first].end) ++first;
  while (first < end && job.visible[end - 1].first >= job.visible[end - 1].end) --end;
  for (; first < end; first += kQueryBlock) {
    with_constant<kQueryBlock>(smaller(kQueryBlock, end - first), [&]<int Queries>() {
      body.template operator()<Queries>(first, seen_by(job, first, Queries));
    });
  }
}

inline void attend_page(const PageAttention& job) {
  for_each_block(job, [&]<int Queries>(int first, Visible seen) {
    alignas(64) float scores[Queries][kPage];
    score<Queries>(job, first, seen, scores);
    mix_block<Queries>(job, first, seen, scores);
  });
}

inline void attend_latent_page(const PageAttention& job) {
  alignas(64) float scores[kMaxQueries][kPage];
  score_latent(job, seen_by(job, 0, job.count), scores);
  for_each_block(job, [&]<int Queries>(int first, Visible seen) {
    mix_block<Queries>(job, first, seen, scores + first);
  });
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
