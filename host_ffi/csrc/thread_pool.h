#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "numa.h"

namespace moejax {

// Runs numbered tasks on the calling thread and `threads - 1` workers, one job at a time.
//
// Each thread starts on its own run of consecutive tasks, so that its memory reads form one
// stream, and then steals from the ends of the others'. A job waits only for tasks that were
// started, never for a worker to turn up: one that is asleep or descheduled costs only its share.
//
// With several NUMA nodes, consecutive workers stay on one node and steal from each other first.
// The calling thread is not ours to pin; it takes the first node's first tasks.
class ThreadPool {
 public:
  // An idle thread sleeps after `spin`.
  ThreadPool(int threads, std::span<const Node> nodes, std::chrono::microseconds spin);
  ~ThreadPool();

  int threads() const { return static_cast<int>(queues_.size()); }
  int nodes() const { return nodes_; }

  // Calls task(index, thread) for every index below `count`. Tasks must not throw.
  template <typename Task>
  void run(int count, const Task& task) {
    if (count == 1 || threads() == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
    } else if (count > 0) {
      dispatch(count, &task, [](const void* context, int index, int thread) {
        (*static_cast<const Task*>(context))(index, thread);
      });
    }
  }

 private:
  using Function = void (*)(const void*, int, int);

  // The first unclaimed task in the low half and the end in the high half. Whoever claims a task
  // holds its job open, so no other synchronisation guards `function_` and `context_`.
  struct alignas(64) Queue {
    std::atomic<uint64_t> range{0};
  };

  void dispatch(int count, const void* context, Function function);
  void drain(int thread);
  void work(int thread);
  void stop();

  int node_of(int thread) const { return thread * nodes_ / threads(); }

  std::vector<Queue> queues_;
  const int nodes_;
  const std::chrono::microseconds spin_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<uint32_t> epoch_{0};
  std::atomic<bool> stopping_{false};
  Function function_ = nullptr;
  const void* context_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
};

}  // namespace moejax
