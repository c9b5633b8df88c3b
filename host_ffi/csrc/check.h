#pragma once

#include <stdexcept>

namespace moejax {

// Refuses a bad argument. The entry points turn the exception into an error for the caller.
inline void check(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace moejax
