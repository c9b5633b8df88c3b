// The two halves of a layer's routed experts. A gate chooses what to refine between them.
#pragma once

#include <span>

#include "products.h"
#include "stack.h"
#include "workspace.h"

namespace moejax {

enum Action : int8_t { kSkip = 0, kBase = 1, kRefine = 2 };

// A choice is one of a token's experts; arrays over choices are [tokens][per_token].
struct Choices {
  int tokens, per_token;
  const int32_t* experts;
  const int8_t* actions;
  std::span<const int32_t> locations;  // Each expert's index in the stacks.
  // With records: the neurons that each refined choice refines, unless it is all of them,
  const bool* neurons = nullptr;
  const int32_t* rest_elsewhere = nullptr;  // and the choices whose other neurons a device runs.

  int count() const { return tokens * per_token; }
};

// Writes or adds base gate and up for each choice that is not skipped.
void project_base(Workspace& workspace, const Stack& base, const Choices& choices,
                  const float* inputs, float* gate_up, Outputs outputs = Outputs::kOverwrite);

// Writes base gate and up for each choice, and unless `norms` is null the norm of their activation.
// Both are zero for a skipped choice.
void base_gate_up(Workspace& workspace, const Stack& base, const Choices& choices,
                  const float* inputs, float* gate_up, Nonlinearity activation, float* norms);

struct FinishingWeights {
  const Stack& down_low;
  const Stack* residual;   // This and `down_high` are null if the experts are not split,
  const Stack* down_high;  // or if they have `records`.
  Nonlinearity activation = {};
  const Records* records = nullptr;
};

// Adds the residual to the refined choices' `gate_up`, applies the activation and down, and mixes
// each token's experts in the order of their ids. Only refined choices read `residual`,
// `down_high` or `records`.
void finish_experts(Workspace& workspace, const FinishingWeights& weights, Choices choices,
                    const float* mixing, const float* inputs, float* gate_up, float* outputs);

}  // namespace moejax
