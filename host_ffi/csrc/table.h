// Lookup tables that stay in their files. moejax/models/tables.py describes a row.
#pragma once

#include "mapping.h"
#include "workspace.h"

namespace moejax {

// Writes `columns` values for each of the rows.
void look_up(Workspace& workspace, const Mapping& table, int columns, std::span<const int32_t> rows,
             float* outputs);

}  // namespace moejax
