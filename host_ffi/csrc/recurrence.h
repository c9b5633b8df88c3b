// The operations of mixers whose state has a fixed size, which they update in place.
#pragma once

#include "workspace.h"

namespace moejax {

// A step's tokens, and one layer's state. A sequence's tokens come in the order of their positions,
// and the one at position 0 starts from zeros.
struct Recurrence {
  int tokens;
  const int32_t* sequences;  // Negative for padding, which changes nothing and yields zeros.
  const int32_t* positions;
  std::span<const int32_t> table;  // Each sequence's entry.
  float* state;                    // [heads][entries][rows * round_up(columns, kStrip)]
  int heads, entries, rows, columns;
};

// SiLU of a causal convolution of rows + 1 taps, on each of `columns` channels.
void convolve(Workspace& workspace, const Recurrence& job, const float* taps, const float* inputs,
              float* outputs);

// The gated delta rule, for keys of `rows` values. A token's `qkv` has all queries, all keys and
// all values; `decays` and `rates` are [tokens][heads], and `outputs` [tokens][heads][columns].
void delta_rule(Workspace& workspace, const Recurrence& job, int key_heads, const float* qkv,
                const float* decays, const float* rates, float* outputs);

}  // namespace moejax
