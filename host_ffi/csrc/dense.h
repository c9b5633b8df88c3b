// The operations that every token takes. Inputs and outputs have one row for each token.
#pragma once

#include <span>

#include "stack.h"
#include "workspace.h"

namespace moejax {

void embed(Workspace& workspace, const Stack& table, std::span<const int32_t> ids, float* outputs);

// Also writes the norm of each input.
void rms_norm(Workspace& workspace, std::span<const float> gains, float epsilon,
              const float* inputs, int tokens, float* outputs, float* norms);

// Turns the last `pairs` pairs of neighbours in each head, in place. A token's `rotary` has their
// cosines, and then their sines.
void turn_last_neighbours(Workspace& workspace, const float* rotary, int pairs, int tokens,
                          int heads, int width, float* values);

// A token has `heads` rows, and row h is multiplied by matrix layer * heads + h.
void linear(Workspace& workspace, const Stack& stack, int layer, const float* inputs, int tokens,
            int heads, float* outputs);

// A matrix as a rough base and as whole rows, `row_size` bytes apart. The rows to redo are those
// whose rough products reach the `rank`th largest of every `stride`th one.
struct SplitMatrix {
  const Stack& base;
  const Layout& whole;
  const uint8_t* rows;
  int64_t row_size;
  int stride, rank;
};

// A token may mark rows. None with a mark counts for that rank. A raised row is redone whatever its
// product, and a banned one never.
constexpr uint8_t kRaised = 2, kBanned = 4;

// Writes whole products for those rows, and rough ones plus the token's offset for the others.
void split_linear(Workspace& workspace, const SplitMatrix& matrix, const float* offsets,
                  const float* inputs, const uint8_t* marks, int tokens, float* outputs);

void float_linear(Workspace& workspace, const float* matrix, int rows, int columns,
                  const float* inputs, int tokens, float* outputs);

}  // namespace moejax
