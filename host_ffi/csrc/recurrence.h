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

// Each channel's mean of the values in the block so far, under a softmax of the logits. With
// `overlap` the results are the second half, which also covers the first half of the block before.
void pool(Workspace& workspace, const Recurrence& job, int block, bool overlap, const float* values,
          const float* logits, float* outputs);

// The gated delta rule, for keys of `rows` values. A token's `qkv` has all queries, all keys and
// all values. `rates` are [tokens][heads], and `outputs` [tokens][heads][columns]. Each head of a
// token has `decay_count` decays: one, or one for each row.
void delta_rule(Workspace& workspace, const Recurrence& job, int key_heads, const float* qkv,
                const float* decays, int decay_count, const float* rates, float* outputs);

}  // namespace moejax
