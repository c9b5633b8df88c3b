// Causal grouped-query or latent attention over a paged cache, which it updates in place.
#pragma once

#include "pages.h"
#include "workspace.h"

namespace moejax {

struct Attention : Paging {
  int heads, kv_heads, head_dim;
  int rotary_dim;  // Leading values of a head that are turned.
  bool latent;     // There are no values: the part of a key that is not turned serves as one.
  int window;      // Positions that a token sees, its own included.
  float scale;
  const float* qkv;     // [tokens][heads + planes() * kv_heads][head_dim]
  const float* rotary;  // [tokens][cosines, sines][rotary_dim / 2]
  float* outputs;       // [tokens][heads][value_dim()]; zeros for a token that sees nothing.
  float* logs;          // [tokens][heads], of each softmax's sum; kNothing if that is empty.
  // Unless negative, each token sees just the entries in its list of so many, where they are >= 0.
  int list_size = -1;
  const int32_t* chosen = nullptr;
  bool bytes = false;  // Whether entries have 8 bits for a value, or else float16.

  int planes() const { return latent ? 1 : 2; }
  int value_dim() const { return latent ? head_dim - rotary_dim : head_dim; }
  bool sparse() const { return list_size >= 0; }
};

void attend(Workspace& workspace, const Attention& attention);

}  // namespace moejax
