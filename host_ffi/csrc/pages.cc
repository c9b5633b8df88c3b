#include "pages.h"

#include "check.h"

namespace moejax {

void Paging::check_addresses() const {
  check(rows > 0 && kPage % rows == 0, "a page's entries must divide its positions");
  int checked_sequence = -1, checked_pages = 0;
  for (int token = 0; token < tokens; ++token) {
    const int sequence = sequences[token], position = positions[token];
    if (sequence < 0) continue;
    check(sequence < sequence_count, "a token's sequence is not in the cache");
    check(position >= 0 && position / kPage < pages_per_sequence,
          "a token's position is beyond the cache's capacity");
    if (sequence != checked_sequence) checked_pages = 0;
    checked_sequence = sequence;
    for (; checked_pages <= position / kPage; ++checked_pages) {
      const int64_t number = page(token, checked_pages);
      check(number >= 0 && number < pages, "the page table points outside the cache");
    }
  }
}

}  // namespace moejax
