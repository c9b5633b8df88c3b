// Files of the host pool. Programs refer to them by handle, so they are never XLA operands.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace moejax {

class Mapping {
 public:
  explicit Mapping(const char* path);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<const uint8_t> bytes() const { return bytes_; }

 private:
  std::span<const uint8_t> bytes_;
};

// Handles are positive and never reused.
int32_t open_mapping(const char* path);
// A call that is using the mapping keeps it until it returns.
void close_mapping(int32_t handle);
// Throws if the handle is not open.
std::shared_ptr<const Mapping> find_mapping(int32_t handle);

}  // namespace moejax
