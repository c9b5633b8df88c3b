#include "workspace.h"

#include <map>

#include "check.h"
#include "isa.h"

namespace moejax {

Workspace::Workspace(std::string_view instruction_set, int threads, Crew crew)
    : kernels(kernels_for(instruction_set)),
      shared_(shared_for(threads, crew)),
      turn_(shared_.turn) {}

Workspace::Shared& Workspace::shared_for(int threads, Crew crew) {
  check(threads >= 1 && threads <= 1024, "the number of threads must be from 1 to 1024");
  // Never destroyed: a program may still be running when the process exits.
  static auto& mutex = *new std::mutex;
  static auto& pools = *new std::map<std::pair<int, int>, Shared>;
  const std::lock_guard lock(mutex);
  return pools.try_emplace({crew.number, threads}, threads, crew).first->second;
}

void* Workspace::allocate_bytes(size_t bytes) {
  if (allocations_ == shared_.blocks.size()) shared_.blocks.emplace_back();
  Block& block = shared_.blocks[allocations_++];
  const size_t count = ceil_div(bytes, sizeof(Line));
  if (block.count < count) {
    block = {};
    block = {std::unique_ptr<Line[]>(new Line[count]), count};
  }
  return block.lines.get();
}

}  // namespace moejax
