// Chooses the entries that each token attends to, by short keys in pages of their own.
#pragma once

#include "pages.h"
#include "workspace.h"

namespace moejax {

struct Indexing : Paging {
  int heads, head_dim, count;
  const float* keys;     // [tokens][head_dim]
  const float* queries;  // [tokens][heads][head_dim]
  const float* weights;  // [tokens][heads]
  int32_t* chosen;       // [tokens][count], ascending, and then -1 if there are too few.
};

// Stores the keys, and finds the written entries with the highest sum over heads of
// weight * max(0, query . key). Of equals, the earlier wins.
void choose(Workspace& workspace, const Indexing& job);

}  // namespace moejax
