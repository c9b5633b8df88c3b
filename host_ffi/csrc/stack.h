#pragma once

#include <cstdint>
#include <span>

#include "kernels.h"

namespace moejax {

// The shape and format of a packed matrix.
struct Layout {
  // `description` is rows, columns, both planes' half bits, the zero level, and the 64 table
  // entries. Throws unless it names a known layout.
  explicit Layout(std::span<const int32_t> description);

  int tiles() const { return ceil_div(rows, kTileRows); }

  Format format;
  int rows, columns, groups, half_bits;
  int64_t tile_bytes;
};

// Packed matrices of one shape and format, one after another in memory.
class Stack : public Layout {
 public:
  // Throws unless `bytes` is a whole number of matrices.
  Stack(std::span<const int32_t> description, std::span<const uint8_t> bytes);

  // Throws if there is no such matrix.
  const uint8_t* matrix(int64_t index) const;

 private:
  std::span<const uint8_t> bytes_;
};

// Experts that have a record for each neuron: its residual rows of gate and up, and its column of
// high down. docs/formats.md describes the bytes.
class Records {
 public:
  // The descriptions are of the residual, and of high down's transpose.
  Records(std::span<const int32_t> residual, std::span<const int32_t> column,
          std::span<const uint8_t> bytes);

  // Its first record. Throws if there is no such expert.
  const uint8_t* expert(int64_t index) const;

  const Layout residual, column;
  const int neurons, slabs;
  const int64_t slab_size, scales_offset, columns_offset, record_bytes;

 private:
  std::span<const uint8_t> bytes_;
};

}  // namespace moejax
