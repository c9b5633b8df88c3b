#include "products.h"

namespace moejax {
namespace {

// More tasks level the threads better; fewer give each a longer stream to read.
constexpr int kTasksPerThread = 8;

int tiles_per_task(std::span<const Term> terms, int independent_terms, int threads) {
  const bool batched = std::ranges::any_of(terms, [](auto& t) { return t.operands.size() > 1; });
  const int tiles = terms[0].stack->tiles();
  const int slices = ceil_div(threads * kTasksPerThread, independent_terms);
  // The prefill kernel works on up to four tiles at once.
  return round_up(ceil_div(tiles, slices), batched ? 4 : 1);
}

}  // namespace

void multiply(Workspace& workspace, std::span<const Term> terms, Outputs outputs) {
  if (terms.empty()) return;
  const bool mix = outputs == Outputs::kMix;
  const int count = terms.size(), rows = terms[0].stack->rows;
  const int tiles = tiles_per_task(terms, mix ? 1 : count, workspace.pool().threads());
  const int slices = ceil_div(rows, tiles * kTileRows), pieces = slices * count;

  // Pieces are numbered in the order one thread would take them.
  const auto term_of = [&](int piece) { return &terms[mix ? piece % count : piece / slices]; };
  const auto first_tile = [&](int piece) { return (mix ? piece / count : piece % slices) * tiles; };
  const auto start_of = [&](int piece) {
    return term_of(piece)->matrix + first_tile(piece) * term_of(piece)->stack->tile_bytes;
  };
  const int pieces_per_task = mix ? count : 1;
  workspace.pool().run(pieces / pieces_per_task, [&](int task, int) {
    for (int piece = task * pieces_per_task; piece < (task + 1) * pieces_per_task; ++piece) {
      const Term& term = *term_of(piece);
      const int first_row = first_tile(piece) * kTileRows;
      workspace.kernels.multiply({
          .format = &term.stack->format,
          .tiles = start_of(piece),
          .upcoming = start_of(std::min(piece + 1, pieces - 1)),
          .tile_bytes = term.stack->tile_bytes,
          .groups = term.stack->groups,
          .first_row = first_row,
          .rows = std::min(tiles * kTileRows, rows - first_row),
          .operands = term.operands.data(),
          .operand_count = int(term.operands.size()),
          .accumulate = outputs != Outputs::kOverwrite,
      });
    }
  });
}

const Activations* quantize(Workspace& workspace, const float* inputs, int tokens, int width) {
  const int64_t groups = ceil_div(width, kGroup);
  Activations* output = workspace.allocate<Activations>(tokens * groups).data();
  workspace.for_each(tokens, width, [&](int64_t token) {
    workspace.kernels.quantize(inputs + token * width, width, output + token * groups);
  });
  return output;
}

}  // namespace moejax
