// Causal grouped-query attention over a paged cache, which it updates in place.
#pragma once

#include "workspace.h"

namespace moejax {

struct Attention {
  int tokens, heads, kv_heads, head_dim;
  float scale;
  const float* qkv;          // [tokens][heads + 2 * kv_heads][head_dim]
  const float* rotary;       // [tokens][cosines, sines][head_dim / 2]
  const int32_t* sequences;  // Negative for padding, which writes nothing and yields zeros.
  const int32_t* positions;
  const int32_t* page_table;  // [sequence_count][pages_per_sequence]
  int sequence_count, pages_per_sequence;
  uint16_t* cache;  // This layer's [kv_heads][pages][2 * kPage * round_up(head_dim, 16)].
  int pages;
  float* outputs;  // [tokens][heads][head_dim]
};

void attend(Workspace& workspace, const Attention& attention);

}  // namespace moejax
