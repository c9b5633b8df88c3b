// Where a step's tokens find their entries in one layer's pages.
#pragma once

#include "kernels.h"

namespace moejax {

struct Paging {
  int tokens;
  const int32_t* sequences;  // Negative for padding, which writes nothing and sees nothing.
  const int32_t* positions;
  const int32_t* table;  // [sequence_count][pages_per_sequence]
  int sequence_count, pages_per_sequence;
  uint16_t* cache;  // [heads][pages][planes * rows * the words of an entry]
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
template <typename Value>
void write_across(const Value* key, int width, int block_size, int lane, Value* block) {
  for (int d = 0; d < width; ++d) block[d * block_size + lane] = key[d];
}

}  // namespace moejax
