// Where the time of a token goes: optional totals of time and bytes read for each named stage.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace moejax {

// Starts collecting, for every call in the process.
void start_timing();
// Stops, and returns a line for each stage: its name, seconds and bytes, between tabs.
std::string stop_timing();

// Times the stages of one call, each until the next begins.
class Stopwatch {
 public:
  ~Stopwatch() { begin(nullptr); }

  // A matrix's shape, if given, becomes part of the stage's name.
  void begin(const char* stage, int rows = 0, int columns = 0);
  void count_bytes(int64_t bytes) { bytes_ += bytes; }

 private:
  std::string stage_;
  std::chrono::steady_clock::time_point started_;
  int64_t bytes_ = 0;
};

}  // namespace moejax
