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

// A scale is rounded up, so that no value exceeds 127 times it.
inline void store_bytes(const float* input, int width, uint16_t* output) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  for (int start = 0; start < width; start += kScaled) {
    F32 x[kScaled / kLanes], peaks{}, poison{};
    for (int v = 0; v < kScaled / kLanes; ++v) {
      x[v] = min(splat(65504.0f), max(splat(-65504.0f), load(input + start + v * kLanes)));
      peaks = max(peaks, abs(x[v])), poison += x[v] * 0.0f;
    }
    const F32 least = splat(max_lanes(peaks) / 127 + sum_lanes(poison));
    const F32 scale = least == least ? F32((U32(least) + 0xffffu) & 0xffff0000u) : least;
    output[width / 2 + start / kScaled] = U32(scale)[0] >> 16;
    for (int v = 0; v < kScaled / kLanes; ++v) {
      const I32 codes = round_to_int(scale > 0 ? x[v] / scale : F32{});
      store(output + (start + v * kLanes) / 2, __builtin_convertvector(codes, Bytes));
    }
  }
}

// kLanes values of an entry.
template <bool Bytes>
MOEJAX_INLINE F32 load_entry(const uint16_t* entry, int width, unsigned column) {
  if constexpr (!Bytes) return load_halves(entry + column);
  const U32 scale = U32{} + (uint32_t{entry[width / 2 + column / kScaled]} << 16);
  return to_float(load_bytes(entry + column / 2)) * F32(scale);
}

// The positions that any of some queries sees.
MOEJAX_INLINE Visible seen_by(const Querying& job, int first, int count) {
  Visible seen{kPage, 0};
  for (const Visible* own = job.visible + first; own < job.visible + first + count; ++own) {
    if (own->first < own->end) seen = {min(seen.first, own->first), max(seen.end, own->end)};
  }
  return seen;
}

// The queries that see any position. Those are consecutive, since positions ascend.
MOEJAX_INLINE Visible seeing(const Querying& job) {
  int first = 0, end = job.count;
  while (first < end && job.visible[first].first >= job.visible[first].end) ++first;
  while (first < end && job.visible[end - 1].first >= job.visible[end - 1].end) --end;
  return {first, end};
}

// Each block of queries asks for an equal share of what is read next, so memory is never idle.
struct Prefetcher {
  template <int Halves>
  MOEJAX_INLINE void advance() {
    for (int i = 0; i < Halves; i += 32) __builtin_prefetch(ahead(next, 2 * i), 0, 2);
    next = ahead(next, step);
  }

  const void* next;
  int64_t step;  // Bytes.
};

template <bool Bytes, int Queries>
MOEJAX_INLINE void score(const PageAttention& job, int first, Visible seen, Prefetcher& values,
                         float (*scores)[kPage]) {
  constexpr int kStep = kAttendVectors * kLanes;
  const int width = job.width, words = entry_words(width, Bytes), span = Bytes ? kScaled : width;
  const float* queries = job.queries + first * width;
  for (int start = seen.first / kStep * kStep; start < seen.end; start += kStep) {
    const uint16_t* blocks[kAttendVectors];
    for (int v = 0; v < kAttendVectors; ++v)
      blocks[v] = job.page + (start + v * kLanes / kKeyBlock * kKeyBlock) * words;
    F32 sums[Queries][kAttendVectors] = {};
    for (int from = 0; from < width; from += span) {
      F32 scales[kAttendVectors] = {};
      for (int v = 0; Bytes && v < kAttendVectors; ++v) {
        const int place = (width / 2 + from / kScaled) * kKeyBlock + v * kLanes % kKeyBlock;
        scales[v] = F32(widen(blocks[v] + place) << 16);
      }
      for (int64_t d = from; d < from + span; ++d) {
        values.advance<entry_words(kStep, Bytes)>();
#pragma GCC unroll 4
        for (int v = 0; v < kAttendVectors; ++v) {
          const int64_t place = d * kKeyBlock + v * kLanes % kKeyBlock;
          const F32 key = Bytes ? to_float(load_bytes(ahead(blocks[v], place))) * scales[v]
                                : load_halves(blocks[v] + place);
#pragma GCC unroll 4
          for (int q = 0; q < Queries; ++q) {
            sums[q][v] = fma(key, splat(queries[q * width + d]), sums[q][v]);
          }
        }
      }
    }
    for (int q = 0; q < Queries; ++q) {
      for (int v = 0; v < kAttendVectors; ++v) store(scores[q] + start + v * kLanes, sums[q][v]);
    }
  }
}

// Turns a query's `own` scores into weights, and the others that are `used` into zeros.
MOEJAX_INLINE void exponentiate(float* scores, Visible own, Visible used,
                                PartialAttention& result) {
  const F32 hidden = splat(-__builtin_inff());
  constexpr int kStep = kAbreast * kLanes;
  const int first = used.first / kStep * kStep;
  F32 peaks = hidden, totals{};
  for (int start = first; start < round_up(used.end, kStep); start += kLanes) {
    const I32 position = lane_numbers() + start;
    const F32 masked =
        (position >= own.first) & (position < own.end) ? load(scores + start) : hidden;
    store(scores + start, masked);
    peaks = max(peaks, masked);
  }
  const float maximum = result.maximum = max_lanes(peaks);
  for (int start = first; start < used.end; start += kStep) {
    F32 weights[kAbreast];
    for_each<kAbreast>([&](int v) { weights[v] = load(scores + start + v * kLanes) - maximum; });
    exp_each(weights);
    for_each<kAbreast>([&](int v) {
      store(scores + start + v * kLanes, weights[v]);
      totals += weights[v];
    });
  }
  result.total = sum_lanes(totals);
}

template <bool Bytes, int Queries, int Vectors>
MOEJAX_INLINE void mix_values(const PageAttention& job, int first, Visible seen, int column,
                              Prefetcher& upcoming, const float (*weights)[kPage]) {
  const int words = entry_words(job.width, Bytes);
  F32 sums[Queries][Vectors] = {};
  for (int position = seen.first; position < seen.end; ++position) {
    const uint16_t* const entry = job.page + (kPage + position) * words;
    upcoming.advance<entry_words(Vectors * kLanes, Bytes)>();
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const F32 value = load_entry<Bytes>(entry, job.width, column + v * kLanes);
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
template <bool Bytes, int Queries>
MOEJAX_INLINE void mix_block(const PageAttention& job, int first, Visible seen,
                             Prefetcher& upcoming, float (*scores)[kPage]) {
  for (int q = 0; q < Queries; ++q) {
    exponentiate(scores[q], job.visible[first + q], seen, job.results[first + q]);
  }
  int column = 0;
  for (; column + kAttendVectors * kLanes <= job.value_width; column += kAttendVectors * kLanes) {
    mix_values<Bytes, Queries, kAttendVectors>(job, first, seen, column, upcoming, scores);
  }
  for (; column < job.value_width; column += kLanes) {
    mix_values<Bytes, Queries, 1>(job, first, seen, column, upcoming, scores);
  }
}

template <bool Bytes>
void attend_blocks(const PageAttention& job) {
  const auto [begin, end] = seeing(job);
  if (begin == end) return;
  const auto for_each_block = [&](int begin, int end, auto body) __attribute__((always_inline)) {
    for (int first = begin; first < end; first += kQueryBlock) {
      with_constant<kQueryBlock>(
          smaller(kQueryBlock, end - first), [&]<int Queries>() __attribute__((always_inline)) {
            body.template operator()<Queries>(first, seen_by(job, first, Queries));
          });
    }
  };
  alignas(64) float scores[kMaxQueries][kPage];
  const int64_t step =
      ceil_div(2 * entry_words(kAttendVectors * kLanes, Bytes), ceil_div(end - begin, kQueryBlock));
  Prefetcher values{job.page + (kPage + job.visible[begin].first) * entry_words(job.width, Bytes),
                    step};
  for_each_block(begin, end,
                 [&]<int Queries>(int first, Visible seen) __attribute__((always_inline)) {
                   score<Bytes, Queries>(job, first, seen, values, scores + first);
                 });
  Prefetcher upcoming{job.upcoming, step};
  for_each_block(begin, end,
                 [&]<int Queries>(int first, Visible seen) __attribute__((always_inline)) {
                   mix_block<Bytes, Queries>(job, first, seen, upcoming, scores + first);
                 });
}

inline void attend_page(const PageAttention& job) {
  job.bytes ? attend_blocks<true>(job) : attend_blocks<false>(job);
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
