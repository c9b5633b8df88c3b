#include "calibration.h"

namespace moejax {

void coarse_product(Workspace& workspace, const float* left, int left_rows, const float* right,
                    int right_rows, int width, float* outputs) {
  constexpr int kRows = 4 * kTileRows, kOperands = 384;  // In a task, whose inputs stay in L2.
  const int groups = ceil_div(width, kGroup);
  const auto rounded = [&](const float* matrix, int rows) {
    const auto own = workspace.allocate<Activations>(round_up(rows, kTileRows) * groups);
    std::ranges::fill(own.subspan(size_t(rows) * groups), Activations{});
    workspace.for_each(rows, width, [&](int64_t row) {
      workspace.kernels.quantize_coarsely(matrix + row * width, width, &own[row * groups]);
    });
    return own.data();
  };
  const Activations* const inputs = rounded(left, left_rows);
  const bool same = left == right && left_rows == right_rows;
  const Activations* const levels = same ? inputs : rounded(right, right_rows);
  const auto operands = workspace.allocate<Operand>(left_rows);
  for (int64_t row = 0; row < left_rows; ++row)
    operands[row] = {inputs + row * groups, outputs + row * right_rows, 1.0f};
  const int across = ceil_div(right_rows, kRows);
  workspace.pool().run(across * ceil_div(left_rows, kOperands), [&](int task, int) {
    const int row = task % across * kRows, first = task / across * kOperands;
    workspace.kernels.multiply_coarse({
        .format = nullptr,
        .tiles = reinterpret_cast<const uint8_t*>(levels + int64_t{row} * groups),
        .upcoming = nullptr,
        .tile_bytes = 0,
        .groups = groups,
        .first_row = row,
        .rows = std::min(kRows, right_rows - row),
        .operands = &operands[first],
        .operand_count = std::min(kOperands, left_rows - first),
        .accumulate = false,
    });
  });
}

void pair_groups(Workspace& workspace, const Pairing& job, int tiles) {
  const size_t bytes = size_t{3} * 64 * job.groups * kGroup;
  std::byte* scratch = workspace.allocate<std::byte>(bytes * workspace.pool().threads()).data();
  workspace.pool().run(tiles, [&](int tile, int thread) {
    workspace.kernels.pair_tile(job, tile, scratch + thread * bytes);
  });
}

}  // namespace moejax
