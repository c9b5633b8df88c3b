// Files of the host pool. Programs refer to them by handle, so they are never XLA operands.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "experts.h"
#include "numa.h"
#include "stack.h"

namespace moejax {

// A file of matrices that each have `tiles` tiles. On one node it is mapped, and shared with other
// processes. On several it is read into memory instead, each node taking its share of every matrix.
// One larger than `room` bytes is only mapped, and its pages come and go as they are used.
class Mapping {
 public:
  Mapping(const char* path, int64_t tiles, int64_t tile_bytes, std::span<const Node> nodes,
          int64_t room);

  std::span<const uint8_t> bytes() const { return {data_.get(), data_.get_deleter().size}; }
  bool is_paged() const { return paged_ != nullptr; }
  int64_t matrix_bytes() const { return matrix_bytes_; }
  // Starts to read one of its matrices from the disk, and does not wait.
  void request(int64_t index) const;
  // Frees the memory of some matrices if the file is paged. Their next use reads them again.
  void release(int64_t first, int64_t count) const;

 private:
  struct File;
  struct Unmap {
    size_t size;
    void operator()(uint8_t* data) const;
  };
  std::unique_ptr<uint8_t[], Unmap> data_{nullptr, Unmap{0}};
  std::shared_ptr<const File> paged_;
  int64_t matrix_bytes_;
};

// Handles are positive and never reused.
int32_t open_mapping(const char* path, int64_t tiles, int64_t tile_bytes);
// A call that is using the mapping keeps it until it returns.
void close_mapping(int32_t handle);
// Throws if the handle is not open.
std::shared_ptr<const Mapping> find_mapping(int32_t handle);

// A stack in the host pool, kept mapped for as long as this object lives.
struct MappedStack {
  MappedStack(std::span<const int32_t> description, int32_t handle)
      : mapping(find_mapping(handle)), stack(description, mapping->bytes()) {}
  std::shared_ptr<const Mapping> mapping;
  Stack stack;
};

// What a pool finishes experts with. A handle of zero stands for a stack that it lacks.
class MappedFinishing {
 public:
  struct Source {
    std::span<const int32_t> description;
    int32_t handle;
  };

  // Records have the handle of `refinement`, and `high` describes their columns.
  MappedFinishing(Source low, Source refinement, Source high, bool by_neuron,
                  Nonlinearity activation);

  FinishingWeights weights() const;

 private:
  MappedStack low_;
  std::optional<MappedStack> refinement_, high_;
  std::shared_ptr<const Mapping> records_mapping_;
  std::optional<Records> records_;
  Nonlinearity activation_;
};

// Zeroes heap memory. Its whole pages go back to the system until they are written.
void zero_lazily(std::span<uint8_t> bytes);

}  // namespace moejax
