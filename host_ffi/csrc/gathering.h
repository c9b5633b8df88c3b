// Scattered entries that threads read in pieces, each thread mostly one piece after another.
#pragma once

#include <utility>

#include "workspace.h"

namespace moejax {

inline Picked part_of(const Picked& picked, int first, int most) {
  return {picked.base, picked.stride, picked.indices + first, std::min(most, picked.count - first)};
}

class Gathering {
 public:
  // `bytes` are read from the start of each entry.
  Gathering(Workspace& workspace, Picked all, int64_t bytes)
      : all_(all), bytes_(bytes), places_(workspace.allocate<Place>(workspace.pool().threads())) {
    std::ranges::fill(places_, Place{});
  }

  // Returns what follows a piece, which its kernel prefetches. If no kernel has done that for this
  // piece, it is done here.
  Picked after(int thread, int first, int count) const {
    if (std::exchange(places_[thread].next, first + count) != first) {
      const Picked soon = part_of(all_, first, ceil_div(kGatherAhead, bytes_));
      for (int i = 0; i < soon.count; ++i) {
        for (int64_t line = 0; line < bytes_; line += 64)
          __builtin_prefetch(soon.at(i) + line, 0, 2);
      }
    }
    return part_of(all_, std::min(first + count, all_.count - 1), all_.count);
  }

 private:
  struct alignas(64) Place {
    int next = -1;
  };

  const Picked all_;
  const int64_t bytes_;
  const std::span<Place> places_;
};

}  // namespace moejax
