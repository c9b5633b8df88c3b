// Attention over entries that lie in rows, wherever those are. It suits many queries for one key:
// entries are widened to floats once for all of them, and lanes hold queries rather than positions.
#pragma once

#include "attend.h"

namespace moejax::MOEJAX_ISA {

constexpr int kRowQueries = kLanes == 4 ? 4 : 6;  // That weigh a strip of values at once.
constexpr int kRowKeys = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
static_assert(2 * kRowKeys <= kRowsAhead);

// Vectors of queries from `first` on, against the keys from `start` on. The first queries widen
// those a little ahead of their use, so that waiting for memory overlaps with arithmetic.
template <int Vectors, bool Widens>
MOEJAX_INLINE void score_keys(const RowAttention& job, int first, int start, int count,
                              float (*keys)[kMaxHeadDim], float (*scores)[kPage]) {
  const int64_t width = job.width, value_offset = job.value_offset;
  const float* queries = job.queries + first * width;
  const uint16_t* const* rows = job.rows + start;
  const auto widen_keys = [&](int64_t line) __attribute__((always_inline)) {
    unroll<kRowKeys>([&]<int P>() __attribute__((always_inline)) {
      const uint16_t* key = rows[P] + line;
      for (int i = 0; i < 16; i += kLanes) store(keys[P] + line + i, load_halves(key + i));
      // A cache line lasts two turns: one asks for a later key, and one for a separate value.
      const bool value = line % 32 && value_offset >= width;
      __builtin_prefetch(value ? key + value_offset : rows[kRowKeys + P] + line, 0, 2);
    });
  };
  if (Widens) widen_keys(0);
  F32 sums[kRowKeys][Vectors] = {};
  for (int64_t line = 0; line < width; line += 16) {
    if (Widens && line + 16 < width) widen_keys(line + 16);
#pragma GCC unroll 2
    for (int64_t d = line; d < line + 16; ++d) {
      unroll<kRowKeys * Vectors>([&]<int I>() __attribute__((always_inline)) {
        constexpr int p = I / Vectors, lane = I % Vectors * kLanes;
        F32& sum = sums[p][I % Vectors];
        sum = fma(load(queries + (lane / 16 * width + d) * 16 + lane % 16), splat(keys[p][d]), sum);
      });
    }
  }
  alignas(64) float block[kRowKeys][Vectors * kLanes];
  unroll<kRowKeys * Vectors>([&]<int I>() __attribute__((always_inline)) {
    store(block[I / Vectors] + I % Vectors * kLanes, sums[I / Vectors][I % Vectors]);
  });
  for (int p = 0; p < count; ++p) {
    for (int q = 0; q < Vectors * kLanes; ++q) scores[first + q][start + p] = block[p][q];
  }
}

inline void score_rows(const RowAttention& job, Visible seen, float (*scores)[kPage]) {
  constexpr int kLeast = 16 / kLanes, kMost = kLanes == 16 ? 2 : kLeast;
  alignas(64) float keys[kRowKeys][kMaxHeadDim];
  for (int start = seen.first; start < seen.end; start += kRowKeys) {
    const int count = smaller(kRowKeys, seen.end - start);
    if (job.count <= 16) {
      score_keys<kLeast, true>(job, 0, start, count, keys, scores);
      continue;
    }
    score_keys<kMost, true>(job, 0, start, count, keys, scores);
    for (int first = kMost * kLanes; first < job.count; first += kMost * kLanes) {
      score_keys<kMost, false>(job, first, start, count, keys, scores);
    }
  }
}

// Likewise, the first queries widen a strip of values for the others.
template <int Queries, int Vectors, bool Widens>
MOEJAX_INLINE void mix_strip(const RowAttention& job, Visible seen, F32 (*values)[Vectors],
                             const float (*weights)[kPage], PartialAttention* results, int column) {
  const uint16_t* const* rows = job.rows;
  const int64_t offset = job.value_offset + column;
  F32 sums[Queries][Vectors] = {};
#pragma GCC unroll 2
  for (int64_t position = seen.first; position < seen.end; ++position) {
    if constexpr (Widens) {
      const uint16_t* own = rows[position] + offset;
      for (int v = 0; v < Vectors; ++v) values[position][v] = load_halves(own + v * kLanes);
    }
    unroll<Queries * Vectors>([&]<int I>() __attribute__((always_inline)) {
      constexpr int q = I / Vectors, v = I % Vectors;
      sums[q][v] = fma(values[position][v], splat(weights[q][position]), sums[q][v]);
    });
  }
  unroll<Queries * Vectors>([&]<int I>() __attribute__((always_inline)) {
    store(results[I / Vectors].values + column + I % Vectors * kLanes,
          sums[I / Vectors][I % Vectors]);
  });
}

template <int Vectors>
void mix_rows(const RowAttention& job, Visible queries, Visible seen, int column,
              const float (*weights)[kPage]) {
  F32 values[kPage][Vectors];
  // Blocks are about equal, because a small one would wait for its own sums.
  for (int first = queries.first, left = ceil_div(queries.end - first, kRowQueries); left; --left) {
    const int count = (queries.end - first) / left;
    with_constant<kRowQueries>(count, [&]<int Queries>() {
      if (first == queries.first) {
        mix_strip<Queries, Vectors, true>(job, seen, values, weights + first, job.results + first,
                                          column);
      } else {
        mix_strip<Queries, Vectors, false>(job, seen, values, weights + first, job.results + first,
                                           column);
      }
    });
    first += count;
  }
}

inline void attend_rows(const RowAttention& job) {
  alignas(64) float scores[kMaxQueries][kPage];
  const Visible seen = seen_by(job, 0, job.count), queries = seeing(job);
  score_rows(job, seen, scores);
  for (int q = queries.first; q < queries.end; ++q) {
    exponentiate(scores[q], job.visible[q], seen, job.results[q]);
  }
  int column = 0;
  for (; column + kAttendVectors * kLanes <= job.value_width; column += kAttendVectors * kLanes) {
    mix_rows<kAttendVectors>(job, queries, seen, column, scores);
  }
  for (; column < job.value_width; column += kLanes)
    mix_rows<1>(job, queries, seen, column, scores);
}

}  // namespace moejax::MOEJAX_ISA
