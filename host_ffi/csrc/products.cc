#include "products.h"

namespace moejax {
namespace {

// More tasks level the threads better; fewer give each a longer stream to read.
constexpr int kTasksPerThread = 8, kMixingTasksPerThread = 2;

// Cuts each term's tiles into slices, none of which crosses from one NUMA node's share to the next.
// A piece is a slice of one term. Pieces are numbered node by node, as the pool's threads are, and
// within a node in the order that one thread should read them.
class Division {
 public:
  Division(std::span<const Term> terms, bool mix, int threads, int nodes)
      : terms_(terms), mix_(mix), nodes_(nodes), tiles_(terms[0].stack->tiles()) {
    const bool batched = std::ranges::any_of(terms, [](auto& t) { return t.operands.size() > 1; });
    const int share = first_tile_of(1, nodes, tiles_);
    const int wanted = mix ? ceil_div(threads * kMixingTasksPerThread, nodes)
                           : ceil_div(threads * kTasksPerThread, nodes * terms.size());
    // The prefill kernel works on up to four tiles at once.
    slice_tiles_ = round_up(ceil_div(share, wanted), batched ? 4 : 1);
    slices_ = ceil_div(share, slice_tiles_);
  }

  struct Piece {
    const Term& term;
    int first_tile, end_tile;

    const uint8_t* start() const { return term.matrix + first_tile * term.stack->tile_bytes; }
  };

  int pieces() const { return nodes_ * slices_ * terms_.size(); }

  Piece piece(int index) const {
    const int count = terms_.size(), node = index / (slices_ * count);
    const int local = index % (slices_ * count), slice = mix_ ? local / count : local % slices_;
    const int end = first_tile_of(node + 1, nodes_, tiles_);
    const int first =
        std::min<int>(first_tile_of(node, nodes_, tiles_) + slice * slice_tiles_, end);
    return {terms_[mix_ ? local % count : local / slices_], first,
            std::min(first + slice_tiles_, end)};
  }

 private:
  std::span<const Term> terms_;
  bool mix_;
  int nodes_, tiles_;
  int slice_tiles_, slices_;  // Slices in one node's share of a term.
};

}  // namespace

void multiply(Workspace& workspace, std::span<const Term> terms, Outputs outputs) {
  if (terms.empty()) return;
  for (const Term& term : terms) {
    workspace.stopwatch.count_bytes(term.stack->tiles() * term.stack->tile_bytes);
  }
  ThreadPool& pool = workspace.pool();
  const bool mix = outputs == Outputs::kMix;
  const Division division(terms, mix, pool.threads(), pool.nodes());
  // Terms that share outputs must take their turns within one task.
  const int pieces = division.pieces(), per_task = mix ? terms.size() : 1;
  pool.run(pieces / per_task, [&](int task, int) {
    for (int index = task * per_task; index < (task + 1) * per_task; ++index) {
      const Division::Piece piece = division.piece(index);
      if (piece.first_tile == piece.end_tile) continue;
      const Stack& stack = *piece.term.stack;
      const int first_row = piece.first_tile * kTileRows;
      workspace.kernels.multiply({
          .format = &stack.format,
          .tiles = piece.start(),
          .upcoming = division.piece(std::min(index + 1, pieces - 1)).start(),
          .tile_bytes = stack.tile_bytes,
          .groups = stack.groups,
          .first_row = first_row,
          .rows = std::min(piece.end_tile * kTileRows, stack.rows) - first_row,
          .operands = piece.term.operands.data(),
          .operand_count = int(piece.term.operands.size()),
          .accumulate = outputs != Outputs::kOverwrite,
      });
    }
  });
}

}  // namespace moejax
