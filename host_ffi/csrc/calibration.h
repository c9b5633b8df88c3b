// The large products of calibrated rounding.
#pragma once

#include "workspace.h"

namespace moejax {

// Every row of `left` times every row of `right`. Both are rotated and rounded to 7 bits, and in
// the same way, so a matrix times itself stays positive semidefinite.
void coarse_product(Workspace& workspace, const float* left, int left_rows, const float* right,
                    int right_rows, int width, float* outputs);

void pair_groups(Workspace& workspace, const Pairing& job, int tiles);

}  // namespace moejax
