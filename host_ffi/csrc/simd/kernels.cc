// Compiled once for each instruction set, with MOEJAX_ISA naming it.
#include "attend.h"
#include "multiply.h"
#include "trellis.h"

namespace moejax::MOEJAX_ISA {

extern const Kernels kKernels;
const Kernels kKernels = {
    .quantize = quantize,
    .multiply = multiply,
    .decode_row = decode_row,
    .multiply_floats = multiply_floats,
    .rms_norm = rms_norm,
    .swiglu = swiglu,
    .to_halves = store_halves,
    .attend_page = attend_page,
    .merge_attention = merge_attention,
    .round_tile = round_tile,
};

}  // namespace moejax::MOEJAX_ISA
