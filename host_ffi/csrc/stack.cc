#include "stack.h"

#include <algorithm>

#include "check.h"

namespace moejax {
namespace {

const uint8_t* entry(std::span<const uint8_t> bytes, int64_t size, int64_t index) {
  check(index >= 0 && index < int64_t(bytes.size()) / size,
        "a layer or an expert's location is out of range");
  return bytes.data() + index * size;
}

}  // namespace

Layout::Layout(std::span<const int32_t> description) {
  check(description.size() == 5 + 64, "a weight format has the wrong length");
  rows = description[0];
  columns = description[1];
  check(rows > 0 && columns > 0 && rows <= 1 << 24 && columns <= 1 << 24,
        "a matrix must have from 1 to 2^24 rows and columns");
  const int first = description[2], second = description[3];
  const auto layout = std::ranges::find_if(
      kLayouts, [&](const auto& planes) { return planes[0] == first && planes[1] == second; });
  check(layout != std::end(kLayouts), "no kernel decodes a weight format with these planes");
  format.layout = layout - kLayouts;
  format.zero = description[4];
  int peaks[2] = {};
  for (int i = 0; i < 64; ++i) {
    const int level = description[5 + i];
    check(level >= 0 && level <= 255, "a weight format's levels must be bytes");
    for (int n = 0; n < 4; ++n) {
      format.tables[i / 32][n][i / 16 % 2][i % 16 * 0x11 >> (4 - n) & 15] = level;
    }
    peaks[i / 32] = std::max(peaks[i / 32], level);
  }
  check(peaks[0] + peaks[1] <= level_limit(first, second) && format.zero >= 0 && format.zero <= 255,
        "a weight format's levels exceed what its kernels can multiply");
  groups = ceil_div(columns, kGroup);
  half_bits = first + second;
  tile_bytes = bytes_of_tile(groups, half_bits);
}

Stack::Stack(std::span<const int32_t> description, std::span<const uint8_t> bytes)
    : Layout(description), bytes_(bytes) {
  check(bytes.size() % (tiles() * tile_bytes) == 0, "packed weights do not match their shape");
}

const uint8_t* Stack::matrix(int64_t index) const {
  return entry(bytes_, tiles() * tile_bytes, index);
}

Records::Records(std::span<const int32_t> of_residual, std::span<const int32_t> of_column,
                 std::span<const uint8_t> bytes)
    : residual(of_residual),
      column(of_column),
      neurons(column.rows),
      slabs(ceil_div(column.groups, kSlabGroups)),
      slab_size(slab_bytes(column.half_bits)),
      scales_offset(2 * row_bytes(residual.groups, residual.half_bits)),
      columns_offset(round_up(scales_offset + slabs * kSlabGroups * 2, 64)),
      record_bytes(columns_offset + slabs * slab_size),
      bytes_(bytes) {
  check(residual.rows == 2 * neurons && residual.columns == column.columns,
        "the residual and down differ in shape");
  check(bytes.size() % (neurons * record_bytes) == 0, "packed weights do not match their shape");
}

const uint8_t* Records::expert(int64_t index) const {
  return entry(bytes_, neurons * record_bytes, index);
}

}  // namespace moejax
