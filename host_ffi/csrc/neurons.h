// Refines single neurons, from a store that keeps each one's host data together.
#pragma once

#include "experts.h"

namespace moejax {

// The rule of the gate `neurons`. Arrays over choices are [tokens][per_token].
struct NeuronChoice {
  int tokens, per_token, expert_count, width, inner;
  Nonlinearity activation;
  const uint16_t* factors;  // [expert_count][3][inner], bfloat16.
  const int32_t* experts;
  const float *inputs, *gate_up, *bounds;
  bool* marks;
  int32_t* counts;
};

// Marks each choice's neurons whose expected errors reach its bound, and counts them.
void choose_neurons(Workspace& workspace, const NeuronChoice& job);

// For each refined choice, sums its chosen neurons' columns, each times its activation once the
// residual is added. Writes the mixed sums to the outputs of the tokens that have any.
//
// Those neurons' gates become zero in `gate_up`, so low down then adds the others. `has_rest`
// receives, for each refined choice, whether there are any.
void refine_neurons(Workspace& workspace, const Records& records, Nonlinearity activation,
                    const Choices& choices, const float* mixing, const Activations* inputs,
                    float* gate_up, float* outputs, bool* has_rest);

}  // namespace moejax
