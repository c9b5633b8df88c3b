// Divides products of packed matrices among threads.
#pragma once

#include <span>

#include "stack.h"
#include "workspace.h"

namespace moejax {

// One matrix of a stack, and the tokens that it multiplies.
struct Term {
  const Stack* stack;
  const uint8_t* matrix;
  std::span<const Operand> operands;
};

enum class Outputs {
  kOverwrite,  // Each operand has an output of its own, which receives the product.
  kAdd,        // Each operand has an output of its own, to which the product is added.
  kMix,        // Terms share outputs, to which their products are added in order.
};

// All terms have the same number of rows.
void multiply(Workspace& workspace, std::span<const Term> terms, Outputs outputs);

}  // namespace moejax
