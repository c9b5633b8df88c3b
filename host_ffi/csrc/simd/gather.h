// Products of rows that are stored one by one. Any sixteen are turned into a tile in the cache, so
// the kernels for tiles serve them, and give the same bits.
#pragma once

#include <numeric>

#include "multiply.h"
#include "shuffles.h"

namespace moejax::MOEJAX_ISA {

// The addresses of a list's entries. Past its end they go on into the upcoming one's, and then
// repeat the last.
inline void list_entries(const Picked& picked, const Picked& upcoming, int count,
                         const uint8_t** __restrict entries) {
  const int own = smaller(count, picked.count), later = smaller(count - own, upcoming.count);
#pragma GCC unroll 4
  for (int i = 0; i < own; ++i) entries[i] = settled_address(picked.at(i));
  for (int i = 0; i < later; ++i) entries[own + i] = settled_address(upcoming.at(i));
  for (int i = own + later; i < count; ++i) entries[i] = entries[i - 1];
}

// Each call asks for one line of some entries, which take turns. Each entry is on another page, so
// the core then looks up those pages together, and does not wait for one after the other.
class EntryPrefetcher {
 public:
  // `count` is a power of two.
  EntryPrefetcher(const uint8_t* const* entries, int count, int bytes)
      : entries_(entries), count_(count), bytes_(bytes), step_(64 / count) {}

  MOEJAX_INLINE void operator()(int = 0) {
    if (offset_ >= bytes_) return;
    __builtin_prefetch(ahead(entries_[asked_++ & (count_ - 1)], offset_ & -64), 0, 2);
    offset_ += step_;
  }

  MOEJAX_INLINE void finish() {
    while (offset_ < bytes_) (*this)();
  }

 private:
  const uint8_t* const* entries_;
  uint64_t count_, bytes_, step_, asked_ = 0, offset_ = 0;
};

// Makes lines of a tile from kLanes words of each row, and prefetches the same part of later rows
// if there are any.
MOEJAX_INLINE void gather_lines(const uint8_t* const* rows, const uint8_t* const* later, int first,
                                uint8_t* lines) {
  for (int row = 0; row < kTileRows; row += kLanes) {
    U32 words[kLanes];
    unroll<kLanes>([&]<int I>() __attribute__((always_inline)) {
      if (later && first % 16 == 0) prefetch_lines<64, 2>(ahead(later[row + I], first * 4));
      words[I] = load<U32>(rows[row + I] + first * 4);
    });
    transpose(words);
    unroll<kLanes>(
        [&]<int I>() __attribute__((always_inline)) { store(lines + I * 64 + row * 4, words[I]); });
  }
}

// Makes a tile's scales of up to 2 * kLanes groups, from `first` on.
inline __attribute__((noinline)) void gather_scales(const uint8_t* const* rows,
                                                    const uint8_t* const* later, int code_lines,
                                                    int first, int groups, uint8_t* scales) {
  alignas(64) uint8_t lines[kLanes][64];
  gather_lines(rows, later, code_lines + first / 2, lines[0]);
  for (int line = 0; line < smaller(kLanes, ceil_div(groups - first, 2)); ++line) {
    for (int row = 0; row < kTileRows; row += kLanes) {
      const U32 pairs = load<U32>(lines[line] + row * 4);
      store(scales + line * 64 + row * 2, __builtin_convertvector(pairs, U16));
      store(scales + line * 64 + 32 + row * 2, __builtin_convertvector(pairs >> 16, U16));
    }
  }
}

// Decode: one token, with only a few groups gathered at a time.
template <typename Decoder>
__attribute__((noinline)) void multiply_one(const GatheredProduct& job, const uint8_t* const* rows,
                                            EntryPrefetcher& prefetcher, const Decoder decoder,
                                            float* output, int count) {
  EntryPrefetcher later = prefetcher;
  constexpr int kLines = Decoder::kGroupBytes / 64, kAtOnce = kLanes / std::gcd(kLines, kLanes);
  alignas(64) uint8_t scales[2 * kLanes][2 * kTileRows], codes[kAtOnce * kLines][64];
  F32 sums[1][kTileVectors] = {};
  for (int first = 0; first < job.groups; first += kAtOnce) {
    if (first % (2 * kLanes) == 0)
      gather_scales(rows, nullptr, job.groups * kLines, first, job.groups, scales[0]);
    const int groups = smaller(kAtOnce, job.groups - first);
    for (int line = 0; line < kAtOnce * kLines && (!line || line < groups * kLines);
         line += kLanes) {
      gather_lines(rows, nullptr, first * kLines + line, codes[line]);
    }
    for (int group = 0; group < groups; ++group) {
      const Activations* const inputs[] = {job.operands[0].input + first + group};
      add_products<kLines + 1>(decoder, codes[group * kLines],
                               scales[(first + group) % (2 * kLanes)], inputs, sums, later);
    }
  }
  prefetcher = later;
  for (int v = 0; v < kTileVectors; ++v)
    store_up_to(output + smaller(v * kLanes, count), sums[0][v], count - v * kLanes);
}

inline void multiply_rows(const GatheredProduct& job) {
  constexpr int kMostRows = kGatheredTiles * kTileRows;
  const int half_bits = kLayouts[job.format->layout][0] + kLayouts[job.format->layout][1];
  const int64_t size = bytes_of_tile(job.groups, half_bits);
  const int count = job.picked.count * job.rows_per_entry, tiles = ceil_div(count, kTileRows);
  const int distance = job.operand_count > 1
                           ? count
                           : smaller(2 * kGatheredTiles, ceil_div(kGatherAhead * job.rows_per_entry,
                                                                  kTileRows * job.prefetched)) *
                                 kTileRows;
  const uint8_t *starts[3 * kMostRows], *rows[2 * kMostRows];
  const int entries = (tiles * kTileRows + distance) / job.rows_per_entry;
  list_entries(job.picked, job.upcoming, entries, starts);
  for (int i = 0; i < tiles * kTileRows + (job.operand_count > 1) * distance; ++i) {
    const int second = i & (job.rows_per_entry - 1);
    rows[i] = starts[i >> (job.rows_per_entry - 1)] + second * row_bytes(job.groups, half_bits);
  }
  for (int tile = 0; tile < tiles; ++tile) {
    const uint8_t* const* own = rows + tile * kTileRows;
    if (job.operand_count == 1) {
      const int first = (tile * kTileRows + distance) / job.rows_per_entry;
      EntryPrefetcher later(starts + first, kTileRows / job.rows_per_entry, job.prefetched);
      with_decoder(*job.format, [&](const auto& decoder) {
        multiply_one(job, own, later, decoder, job.operands[0].output + tile * kTileRows,
                     count - tile * kTileRows);
      });
      later.finish();
      continue;
    }
    // What runs over the end of a tile is overwritten, or lands in the spare room.
    uint8_t* const gathered = job.scratch + tile * size;
    const int lines = job.groups * 2 * half_bits;
    for (int first = 0; first < job.groups; first += 2 * kLanes) {
      gather_scales(own, own + distance, lines, first, job.groups,
                    gathered + first * 2 * kTileRows);
    }
    for (int line = 0; line < lines; line += kLanes) {
      gather_lines(own, own + distance, line, gathered + scale_bytes(job.groups) + line * 64);
    }
  }
  if (job.operand_count == 1) return;
  multiply({
      .format = job.format,
      .tiles = job.scratch,
      .upcoming = job.scratch,
      .tile_bytes = size,
      .groups = job.groups,
      .first_row = 0,
      .rows = count,
      .operands = job.operands,
      .operand_count = job.operand_count,
      .accumulate = false,
  });
}

}  // namespace moejax::MOEJAX_ISA
