// Where a step's tokens find their entries in one layer's pages of float16.
#pragma once

#include "kernels.h"

namespace moejax {

struct Paging {
  int tokens;
  const int32_t* sequences;  // Negative for padding, which writes nothing and sees nothing.
  const int32_t* positions;
  const int32_t* table;  // [sequence_count][pages_per_sequence]
  int sequence_count, pages_per_sequence;
  uint16_t* cache;  // [heads][pages][planes * rows * round_up(width, 16)]
  int pages;
  int rows = kPage;  // Entries in a page. Of the positions that share one, the last writes it.

  int stride() const { return kPage / rows; }
  // The entries that this token and the earlier ones of its sequence write.
  int written(int token) const {
    return sequences[token] < 0 ? 0 : (positions[token] + 1) / stride();
  }
  bool writes(int token) const {
    return sequences[token] >= 0 && (positions[token] + 1) % stride() == 0;
  }
  int64_t page(int token, int index) const {
    return table[int64_t{sequences[token]} * pages_per_sequence + index];
  }

  // Throws unless every page up to each token's own is in the cache.
  void check_addresses() const;
};

// Keys that are scored side by side lie in blocks, as [width][block_size].
inline void write_across(const uint16_t* key, int width, int block_size, int row, uint16_t* page) {
  uint16_t* first = page + row / block_size * block_size * width + row % block_size;
  for (int d = 0; d < width; ++d) first[d * block_size] = key[d];
}

}  // namespace moejax
