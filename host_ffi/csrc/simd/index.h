// An indexer's scores, and the search for the highest. A rank is an integer in its score's order.
#pragma once

#include "vector.h"

namespace moejax::MOEJAX_ISA {

constexpr int kRankedBlocks = kLanes == 16 ? 4 : 1, kRankedHeads = kLanes == 4 ? 4 : 6;
constexpr int kRankedVectors = kRankedBlocks * kKeyBlock / kLanes;
static_assert(2 * kRankedBlocks <= kBlocksAhead + 1);

template <int Heads>
MOEJAX_INLINE void add_heads(const KeyRanking& job, int block, int first, F32* scores) {
  const int width = job.head_dim;
  const float* queries = job.queries + first * width;
  const uint16_t* const* blocks = job.blocks + block;
  F32 sums[Heads][kRankedVectors] = {};
  for (int d = 0; d < width; ++d) {
    F32 keys[kRankedVectors];
    unroll<kRankedVectors>([&]<int V>() __attribute__((always_inline)) {
      constexpr int kBlock = V * kLanes / kKeyBlock, kLane = V * kLanes % kKeyBlock;
      if (kLane == 0) __builtin_prefetch(blocks[kBlock + kRankedBlocks] + d * kKeyBlock);
      keys[V] = load_halves(blocks[kBlock] + d * kKeyBlock + kLane);
    });
    unroll<Heads * kRankedVectors>([&]<int I>() __attribute__((always_inline)) {
      constexpr int h = I / kRankedVectors, v = I % kRankedVectors;
      sums[h][v] = fma(keys[v], splat(queries[h * width + d]), sums[h][v]);
    });
  }
  unroll<Heads * kRankedVectors>([&]<int I>() __attribute__((always_inline)) {
    constexpr int h = I / kRankedVectors, v = I % kRankedVectors;
    scores[v] = fma(max(sums[h][v], F32{}), splat(job.weights[first + h]), scores[v]);
  });
}

inline void rank_keys(const KeyRanking& job) {
  for (int block = 0; block < job.count; block += kRankedBlocks) {
    F32 scores[kRankedVectors] = {};
    for (int first = 0; first < job.heads; first += kRankedHeads) {
      with_constant<kRankedHeads>(smaller(kRankedHeads, job.heads - first), [&]<int Heads>() {
        add_heads<Heads>(job, block, first, scores);
      });
    }
    for (int v = 0; v < kRankedVectors; ++v) {
      const I32 bits = I32(scores[v]);
      store(job.ranks + block * kKeyBlock + v * kLanes, bits < 0 ? -(bits & 0x7fffffff) : bits);
    }
  }
}

constexpr int32_t kNoRank = -0x7fffffff - 1;  // Below that of any score.

// Fills up a last block, so that whole blocks can be read.
MOEJAX_INLINE void pad_ranks(int32_t* ranks, int size) {
  for (; size % kKeyBlock; ++size) ranks[size] = kNoRank;
}

MOEJAX_INLINE int count_above(const int32_t* ranks, int size, int32_t bound) {
  I32 counts[kKeyBlock / kLanes] = {};
  for (int i = 0; i < size; i += kKeyBlock) {
    for (int v = 0; v < kKeyBlock / kLanes; ++v)
      counts[v] -= load<I32>(ranks + i + v * kLanes) > bound;
  }
  int count = 0;
  for (I32 each : counts) count += sum_lanes(each);
  return count;
}

// A bound that at least `count` of the ranks reach, and that at most `count` exceed.
inline int32_t find_bound(const int32_t* ranks, int size, int count) {
  int64_t bound = kNoRank;
  for (int64_t step = int64_t{1} << 31; step > 0; step /= 2) {
    const int reaching = count_above(ranks, size, bound + step - 1);
    if (reaching >= count) bound += step;
    if (reaching == count) break;
  }
  return bound;
}

// A bit for each rank of one block.
MOEJAX_INLINE uint32_t lanes_above(const int32_t* ranks, int32_t bound) {
  I32 bits{};
  for (int lane = 0; lane < kKeyBlock; lane += kLanes) {
    bits |= (load<I32>(ranks + lane) > bound) & (splat(1) << (lane_numbers() + lane));
  }
  return sum_lanes(bits);
}

// Moves the ranks that can be among the highest to the front, and returns their number.
// The highest of `count` disjoint sets all reach a bound, so nothing below it is needed.
inline int narrow_ranks(int32_t* ranks, int size, int count, int32_t* places) {
  const int sets = round_up(2 * count, kKeyBlock);
  int32_t bound = kNoRank;
  if (size >= 2 * sets) {
    int32_t* const peaks = places;
    std::memcpy(peaks, ranks, sets * sizeof *ranks);
    for (int first = sets; first < size; first += sets) {
      for (int i = 0; i < smaller(sets, size - first); i += kLanes) {
        store(peaks + i, max(load<I32>(peaks + i), load<I32>(ranks + first + i)));
      }
    }
    bound = find_bound(peaks, sets, count) - 1;
  }
  int kept = 0;
  for (int first = 0; first < size; first += kKeyBlock) {
    for (uint32_t bits = lanes_above(ranks + first, bound); bits; bits &= bits - 1) {
      places[kept] = first + __builtin_ctz(bits);
      ranks[kept] = ranks[places[kept]];
      ++kept;
    }
  }
  return kept;
}

inline void list_highest(int32_t* ranks, int size, int count, int32_t* scratch, int32_t* list) {
  pad_ranks(ranks, size);
  size = narrow_ranks(ranks, size, count, scratch);
  pad_ranks(ranks, size);
  const int32_t bound = find_bound(ranks, size, count);
  int ties = count - count_above(ranks, size, bound);
  for (int i = 0, listed = 0; listed < count; ++i) {
    const bool tied = (ranks[i] == bound) & (ties > 0);
    list[listed] = scratch[i];
    listed += (ranks[i] > bound) | tied;
    ties -= tied;
  }
}

}  // namespace moejax::MOEJAX_ISA
