#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "kernels.h"
#include "stages.h"
#include "thread_pool.h"

namespace moejax {

// Which threads a call runs on. The default is the cpu backend's; each device has its own.
struct Crew {
  int number = 0;
  std::chrono::microseconds spin{200};  // Enough to bridge the gaps between the calls of a step.
};

// Sole use, for one call, of a pool of threads and its scratch memory. Calls that ask for the same
// crew and number of threads share a pool and take turns.
class Workspace {
 public:
  Workspace(std::string_view instruction_set, int threads, Crew crew = {});

  const Kernels& kernels;
  Stopwatch stopwatch;

  ThreadPool& pool() { return shared_.pool; }

  // Uninitialised memory, aligned to 64 bytes, that lasts as long as this workspace.
  template <typename T>
  std::span<T> allocate(size_t count) {
    return {static_cast<T*>(allocate_bytes(count * sizeof(T))), count};
  }

  // Calls body(index) or body(index, thread) for every index below `count`, where one index touches
  // about `floats` values. Work too small to repay a hand-over stays on this thread.
  template <typename Body>
  void for_each(int count, int64_t floats, const Body& body) {
    const int run = std::max<int64_t>(1, 8192 / std::max<int64_t>(1, floats));
    pool().run(ceil_div(count, run), [&](int task, [[maybe_unused]] int thread) {
      const int end = std::min(count, (task + 1) * run);
      for (int index = task * run; index < end; ++index) {
        if constexpr (std::is_invocable_v<Body, int, int>) {
          body(index, thread);
        } else {
          body(index);
        }
      }
    });
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct Block {
    std::unique_ptr<Line[]> lines;
    size_t count = 0;
  };
  struct Shared {
    Shared(int threads, Crew crew) : pool(threads, numa_nodes(), crew.spin) {}
    std::mutex turn;
    ThreadPool pool;
    std::vector<Block> blocks;  // The n-th allocation of every call reuses the n-th block.
  };

  static Shared& shared_for(int threads, Crew crew);
  void* allocate_bytes(size_t bytes);

  Shared& shared_;
  std::lock_guard<std::mutex> turn_;
  size_t allocations_ = 0;
};

}  // namespace moejax
