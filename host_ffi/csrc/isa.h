// The instruction sets this library was compiled for.
#pragma once

#include <span>
#include <string_view>

#include "kernels.h"

namespace moejax {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this CPU can run, fastest first.
std::span<const InstructionSet> instruction_sets();

// Throws if this CPU cannot run the set.
const Kernels& kernels_for(std::string_view name);

}  // namespace moejax
