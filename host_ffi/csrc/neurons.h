// Refines single neurons, from a store that keeps each one's host data together.
#pragma once

#include "experts.h"

namespace moejax {

// For each refined choice, sums its chosen neurons' columns, each times its activation once the
// residual is added. Writes the mixed sums to the outputs of the tokens that have any.
//
// Those neurons' gates become zero in `gate_up`, so low down then adds the others. `has_rest`
// receives, for each refined choice, whether there are any.
void refine_neurons(Workspace& workspace, const Records& records, Nonlinearity activation,
                    const Choices& choices, const float* mixing, const Activations* inputs,
                    float* gate_up, float* outputs, bool* has_rest);

}  // namespace moejax
