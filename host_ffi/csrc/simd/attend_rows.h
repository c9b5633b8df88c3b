// Attention over entries that lie in rows, wherever those are. It suits many queries for one key:
// entries are rounded to 16-bit integers once for all of them, whose products are twice as fast as
// float32's.
#pragma once

#include "attend.h"
#include "shuffles.h"

namespace moejax::MOEJAX_ISA {

constexpr int kRowQueries = kLanes == 16 ? 6 : kLanes == 8 ? 5 : 4;  // That take a strip at once.
constexpr int kStripWidth = kAttendVectors * kLanes;
constexpr float kShortNorm = 32750;  // Rounding kMaxHeadDim values adds less than 13 to it.

using Strip = I32[kAttendVectors];

struct Magnitude {
  float scale, peak;  // The peak is of the codes.
};

template <typename Load>
MOEJAX_INLINE Magnitude round_to_shorts(Load load_at, int width, int16_t* output) {
  constexpr int kChains = 16 / kLanes;
  F32 x[kMaxHeadDim / kLanes], squares[kChains] = {}, peaks{};
  for (int v = 0; v < width / kLanes; v += kChains) {
    for (int i = 0; i < kChains; ++i) {
      const F32 own = x[v + i] = load_at((v + i) * kLanes);
      squares[i] = fma(own, own, squares[i]), peaks = max(peaks, abs(own));
    }
  }
  for (int i = 1; i < kChains; ++i) squares[0] += squares[i];
  const float norm = __builtin_sqrtf(sum_lanes(squares[0]));
  const float inverse = norm > 1e-18f ? kShortNorm / norm : 0.0f;
  for (int v = 0; v < width / kLanes; ++v) {
    const U32 codes = U32(fma(x[v], splat(inverse), splat(kRounder)));
    store(output + v * kLanes, __builtin_convertvector(codes, U16));
  }
  return {norm / kShortNorm, max_lanes(peaks) * inverse + 1};
}

inline float store_shorts(const float* input, int width, int16_t* output) {
  return round_to_shorts([&](int column) { return load(input + column); }, width, output).scale;
}

// A page's entries as integers. Those that no query sees are zeros, up to whole strips.
struct ShortEntries {
  template <bool Bytes>
  void round(const RowAttention& job, Visible seen, int offset) {
    const int words = entry_words(job.width, Bytes);
    for (int position = 0; position < round_up(seen.end, kStripWidth); ++position) {
      int16_t* const output = job.scratch->entries[position];
      if (position < seen.first || position >= seen.end) {
        std::memset(output, 0, job.width * sizeof *output);
        scales[position] = peaks[position] = 0;
        continue;
      }
      const uint16_t* const entry = job.rows[position] + offset;
      for (int word = 0; word < words; word += 32)
        __builtin_prefetch(ahead(job.rows[position + kRowsAhead], 2 * (offset + word)));
      const auto [scale, peak] =
          round_to_shorts([&](int column) { return load_entry<Bytes>(entry, job.width, column); },
                          job.width, output);
      scales[position] = scale, peaks[position] = peak;
    }
  }

  float scales[kPage], peaks[kPage];
};

// Some rows of pairs, `stride` bytes apart, times a strip. Sums go to use(row, vector, sum).
template <int Rows, typename Use>
__attribute__((noinline)) void multiply_strip(const int16_t* rows, int64_t stride,
                                              const Strip* strip, int first, int end, Use use) {
  const auto each = [](auto body) __attribute__((always_inline)) {
    unroll<Rows * kAttendVectors>([&]<int I>() __attribute__((always_inline)) {
      body(I / kAttendVectors, I % kAttendVectors);
    });
  };
  I32 sums[Rows][kAttendVectors] = {};
#pragma GCC unroll 1
  for (int64_t pair = first; pair < end; ++pair) {
    unroll<Rows>([&]<int Row>() __attribute__((always_inline)) {
      const I32 own = splat(load<int32_t>(ahead(rows, Row * stride + 4 * pair)));
      add_each<ShortDot>(sums[Row], strip[pair], own);
    });
  }
  each([&](int row, int v) { use(row, v, to_float(sums[row][v])); });
}

// Blocks are about equal, because a small one would wait for its own sums.
template <typename Body>
MOEJAX_INLINE void for_query_blocks(Visible queries, Body body) {
  for (int first = queries.first, left = ceil_div(queries.end - first, kRowQueries); left; --left) {
    const int count = (queries.end - first) / left;
    with_constant<kRowQueries>(count, [&]<int Rows>() { body.template operator()<Rows>(first); });
    first += count;
  }
}

inline void score_rows(const RowAttention& job, Visible queries, Visible seen,
                       const float* scales) {
  RowScratch& scratch = *job.scratch;
  Strip* const strip = reinterpret_cast<Strip*>(scratch.strip);
  for (int start = seen.first / kStripWidth * kStripWidth; start < seen.end; start += kStripWidth) {
    for (int v = 0; v < kAttendVectors; ++v) {
      for (int pair = 0; pair < job.width / 2; pair += kLanes) {
        U32 words[kLanes];
        unroll<kLanes>([&]<int I>() __attribute__((always_inline)) {
          words[I] = load<U32>(scratch.entries[start + v * kLanes + I] + 2 * pair);
        });
        transpose(words);
        unroll<kLanes>([&]<int I>()
                           __attribute__((always_inline)) { strip[pair + I][v] = I32(words[I]); });
      }
    }
    for_query_blocks(queries, [&]<int Rows>(int first) {
      const ShortQuery* const own = job.queries + first;
      float (*const scores)[kPage] = scratch.scores + first;
      multiply_strip<Rows>(own->codes, sizeof *own, strip, 0, job.width / 2,
                           [=](int q, int v, F32 sum) __attribute__((always_inline)) {
                             const int place = start + v * kLanes;
                             store(scores[q] + place, sum * (load(scales + place) * own[q].scale));
                           });
    });
  }
}

// Rounds a query's weights, times the values' scales, as finely as no sum can overflow. Returns
// their scale.
inline float round_weights(const float* weights, Visible seen, const ShortEntries& values,
                           int16_t* output) {
  F32 scaled[kPage / kLanes], peaks{}, bounds{};
  const int first = seen.first / kLanes, end = ceil_div(seen.end, kLanes);
  for (int v = first; v < end; ++v) {
    scaled[v] = load(weights + v * kLanes) * load(values.scales + v * kLanes);
    peaks = max(peaks, scaled[v]), bounds = fma(scaled[v], load(values.peaks + v * kLanes), bounds);
  }
  const float scale = max(max_lanes(peaks) / 32767, sum_lanes(bounds) / 2.1e9f);
  const F32 inverse = splat(scale > 1e-37f ? 1 / scale : 0.0f);
  for (int v = first; v < end; ++v) {
    const U32 codes = U32(fma(scaled[v], inverse, splat(kRounder)));
    store(output + v * kLanes, __builtin_convertvector(codes, U16));
  }
  return scale;
}

inline void mix_rows(const RowAttention& job, Visible queries, Visible seen, const float* scales) {
  RowScratch& scratch = *job.scratch;
  Strip* const strip = reinterpret_cast<Strip*>(scratch.strip);
  const int first_pair = seen.first / 2, end_pair = ceil_div(seen.end, 2);
  for (int column = 0; column < job.value_width; column += kStripWidth) {
    const int vectors = smaller(kAttendVectors, (job.value_width - column) / kLanes);
    for (int pair = first_pair; pair < end_pair; ++pair) {
      const auto half = [&](int n, int v) {
        const int place = job.width - job.value_width + column + smaller(v, vectors - 1) * kLanes;
        return widen(reinterpret_cast<const uint16_t*>(scratch.entries[2 * pair + n]) + place);
      };
      for (int v = 0; v < kAttendVectors; ++v) strip[pair][v] = I32(half(0, v) | half(1, v) << 16);
    }
    for_query_blocks(queries, [&]<int Rows>(int first) {
      const PartialAttention* const results = job.results + first;
      multiply_strip<Rows>(scratch.weights[first], sizeof scratch.weights[0], strip, first_pair,
                           end_pair, [=](int q, int v, F32 sum) __attribute__((always_inline)) {
                             if (v >= vectors) return;
                             store(results[q].values + column + v * kLanes,
                                   sum * scales[first + q]);
                           });
    });
  }
}

inline void attend_rows(const RowAttention& job) {
  const Visible seen = seen_by(job, 0, job.count), queries = seeing(job);
  if (queries.first == queries.end) return;
  ShortEntries entries;
  const auto round = [&](int offset) {
    job.bytes ? entries.round<true>(job, seen, offset) : entries.round<false>(job, seen, offset);
  };
  round(0);
  score_rows(job, queries, seen, entries.scales);
  if (job.value_offset) round(job.value_offset);
  float scales[kMaxRowQueries];
  for (int q = queries.first; q < queries.end; ++q) {
    exponentiate(job.scratch->scores[q], job.visible[q], seen, job.results[q]);
    scales[q] = round_weights(job.scratch->scores[q], seen, entries, job.scratch->weights[q]);
  }
  mix_rows(job, queries, seen, scales);
}

}  // namespace moejax::MOEJAX_ISA
