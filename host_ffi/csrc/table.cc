#include "table.h"

#include <cstring>

#include "check.h"

namespace moejax {

void look_up(Workspace& workspace, const Mapping& table, int columns, std::span<const int32_t> rows,
             float* outputs) {
  const int64_t row_size = sizeof(float) + round_up(columns, 4);
  check(row_size == table.matrix_bytes(), "a table's rows have another width");
  check(rows.size() < 1 << 30, "too many rows in one call");
  const int64_t count = table.bytes().size() / row_size;
  for (int32_t row : rows) check(row >= 0 && row < count, "a row is outside the table");
  workspace.stopwatch.begin("table");
  workspace.stopwatch.count_bytes(rows.size() * row_size);
  // The disk then serves all of them at once, where faults would ask for one after another.
  workspace.for_each(rows.size(), 1024, [&](int i) { table.request(rows[i]); });
  workspace.for_each(rows.size(), columns, [&](int64_t i) {
    const uint8_t* row = table.bytes().data() + rows[i] * row_size;
    float scale;
    std::memcpy(&scale, row, sizeof scale);
    const auto* codes = reinterpret_cast<const int8_t*>(row + sizeof scale);
    for (int column = 0; column < columns; ++column)
      outputs[i * columns + column] = codes[column] * scale;
  });
}

}  // namespace moejax
