#pragma once

#include <cstdint>
#include <span>

#include "kernels.h"

namespace moejax {

// Packed matrices of one shape and format, one after another in memory.
class Stack {
 public:
  // `description` is rows, columns, both planes' half bits, the zero level, and the 64 table
  // entries. Throws unless it names a known layout and `bytes` is a whole number of matrices.
  Stack(std::span<const int32_t> description, std::span<const uint8_t> bytes);

  // Throws if there is no such matrix.
  const uint8_t* matrix(int64_t index) const;

  int tiles() const { return ceil_div(rows, kTileRows); }

  Format format;
  int rows, columns, groups;
  int64_t tile_bytes;

 private:
  std::span<const uint8_t> bytes_;
};

}  // namespace moejax
