// The operations on several residual streams. Inputs and outputs have one row for each token.
#pragma once

#include "workspace.h"

namespace moejax {

void stream_weights(Workspace& workspace, const StreamWeighing& job);

}  // namespace moejax
