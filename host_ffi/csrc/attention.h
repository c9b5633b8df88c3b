// Causal grouped-query or latent attention over a paged cache, which it updates in place.
#pragma once

#include "workspace.h"

namespace moejax {

struct Attention {
  int tokens, heads, kv_heads, head_dim;
  int rotary_dim;  // Leading values of a head that are turned.
  bool latent;     // There are no values: the part of a key that is not turned serves as one.
  int window;      // Positions that a token sees, its own included.
  float scale;
  const float* qkv;          // [tokens][heads + planes() * kv_heads][head_dim]
  const float* rotary;       // [tokens][cosines, sines][rotary_dim / 2]
  const int32_t* sequences;  // Negative for padding, which writes nothing and yields zeros.
  const int32_t* positions;
  const int32_t* page_table;  // [sequence_count][pages_per_sequence]
  int sequence_count, pages_per_sequence;
  uint16_t* cache;  // This layer's [kv_heads][pages][planes() * kPage * round_up(head_dim, 16)].
  int pages;
  float* outputs;  // [tokens][heads][value_dim()]

  int planes() const { return latent ? 1 : 2; }
  int value_dim() const { return latent ? head_dim - rotary_dim : head_dim; }
};

void attend(Workspace& workspace, const Attention& attention);

}  // namespace moejax
