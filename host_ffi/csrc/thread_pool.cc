#include "thread_pool.h"

#include <chrono>

namespace moejax {
namespace {

using namespace std::chrono_literals;

// From here on a spinning thread offers its core, in case the thread it awaits needs it.
constexpr auto kSelfish = 2us;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns the first value of `word` that satisfies `ready`.
template <typename Word, typename Ready>
Word await(const std::atomic<Word>& word, std::chrono::microseconds spin, Ready ready) {
  const auto start = std::chrono::steady_clock::now();
  for (;;) {
    Word value{};
    for (int i = 0; i < 4; ++i) {
      value = word.load(std::memory_order_acquire);
      if (ready(value)) return value;
      relax();
    }
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > spin) {
      word.wait(value);
    } else if (waited > kSelfish) {
      std::this_thread::yield();
    }
  }
}

// Returns a task from one end of the range, or -1.
int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t front = seen, end = seen >> 32;
    if (front >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                    std::memory_order_relaxed)) {
      return from_front ? front : end - 1;
    }
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::span<const Node> nodes, std::chrono::microseconds spin)
    : queues_(threads), nodes_(nodes.size()), spin_(spin) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread, node = nodes[node_of(thread)]] {
        if (nodes_ > 1) run_on(node);
        work(thread);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++epoch_;
  epoch_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* context, Function function) {
  function_ = function;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](uint64_t thread) {
    return (count * thread + threads() - 1) / threads();
  };
  for (int thread = 0; thread < threads(); ++thread) {
    queues_[thread].range.store(boundary(thread) | boundary(thread + 1) << 32,
                                std::memory_order_release);
  }
  ++epoch_;
  epoch_.notify_all();
  drain(0);
  await(unfinished_, spin_, [](int count) { return count == 0; });
}

void ThreadPool::drain(int thread) {
  const auto first_of = [&](int node) { return (node * threads() + nodes_ - 1) / nodes_; };
  const int first = first_of(node_of(thread)), near = first_of(node_of(thread) + 1) - first;
  for (int offset = 0; offset < threads(); ++offset) {
    const int owner = offset < near ? first + (thread - first + offset) % near : first + offset;
    std::atomic<uint64_t>& range = queues_[owner % threads()].range;
    int finished = 0;
    for (int index; (index = claim(range, offset == 0)) >= 0; ++finished) {
      function_(context_, index, thread);
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) {
      if (thread != 0) unfinished_.notify_one();
      return;
    }
    if (unfinished_.load(std::memory_order_relaxed) == 0) return;
  }
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;;) {
    seen = await(epoch_, spin_, [&](uint32_t epoch) { return epoch != seen; });
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace moejax
