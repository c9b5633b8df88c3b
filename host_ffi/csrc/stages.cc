#include "stages.h"

#include <atomic>
#include <map>
#include <mutex>
#include <sstream>

namespace moejax {
namespace {

struct Total {
  std::chrono::duration<double> time{};
  int64_t bytes = 0;
};

std::atomic<bool> timing{false};
std::mutex mutex;
auto& totals = *new std::map<std::string, Total>;

}  // namespace

void start_timing() {
  const std::lock_guard lock(mutex);
  totals.clear();
  timing = true;
}

std::string stop_timing() {
  const std::lock_guard lock(mutex);
  timing = false;
  std::ostringstream lines;
  for (const auto& [stage, total] : totals) {
    lines << stage << '\t' << total.time.count() << '\t' << total.bytes << '\n';
  }
  return lines.str();
}

void Stopwatch::begin(const char* stage, int rows, int columns) {
  if (!timing.load(std::memory_order_relaxed)) return;
  if (!stage_.empty()) {
    const auto elapsed = std::chrono::steady_clock::now() - started_;
    const std::lock_guard lock(mutex);
    totals[stage_].time += elapsed;
    totals[stage_].bytes += bytes_;
  }
  stage_ = stage ? stage : "";
  if (rows > 0) stage_ = stage_ + ' ' + std::to_string(rows) + ' ' + std::to_string(columns);
  bytes_ = 0;
  started_ = std::chrono::steady_clock::now();
}

}  // namespace moejax
