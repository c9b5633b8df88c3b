// Compiled once for each instruction set, with MOEJAX_ISA naming it.
#include "attend_rows.h"
#include "calibration.h"
#include "columns.h"
#include "index.h"
#include "marks.h"
#include "recur.h"
#include "shared.h"
#include "streams.h"
#include "trellis.h"

namespace moejax::MOEJAX_ISA {

static uint32_t read_lines(const uint8_t* bytes, int64_t count, int prefetch_bytes) {
  U32 sum{};
  for (const uint8_t* line = bytes; line < bytes + 64 * count; line += 64) {
    if (prefetch_bytes > 0) prefetch_lines<64, 3>(ahead(line, min(prefetch_bytes, kNearBytes)));
    if (prefetch_bytes > kNearBytes) prefetch_lines<64, 2>(ahead(line, prefetch_bytes));
    for (int v = 0; v < kTileVectors; ++v) sum += load<U32>(line + v * sizeof(U32));
  }
  return sum_lanes(sum);
}

extern const Kernels kKernels;
const Kernels kKernels = {
    .quantize = quantize<127>,
    .multiply = multiply,
    .multiply_rows = multiply_rows,
    .stretch = stretch,
    .multiply_pair = multiply_pair,
    .mark_neurons = mark_neurons,
    .list_marked = list_marked,
    .refine_activations = refine_activations,
    .sum_columns = sum_columns,
    .unpack_columns = unpack_columns,
    .sum_unpacked_columns = sum_unpacked_columns,
    .mix_slab = mix_slab,
    .decode_row = decode_row,
    .multiply_floats = multiply_floats,
    .multiply_float_block = multiply_float_block,
    .rms_norm = rms_norm,
    .activate = activate,
    .to_halves = store_halves,
    .to_bytes = store_bytes,
    .to_shorts = store_shorts,
    .attend_page = attend_page,
    .attend_rows = attend_rows,
    .merge_attention = merge_attention,
    .rank_keys = rank_keys,
    .list_highest = list_highest,
    .stream_weights = stream_weights,
    .pool = pool,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .read_lines = read_lines,
    .round_tile = round_tile,
    .quantize_coarsely = quantize<kCoarsePeak>,
    .multiply_coarse = multiply_coarse,
    .pair_tile = pair_tile,
};

}  // namespace moejax::MOEJAX_ISA
