// What Python calls directly, through ctypes. Functions that can fail return a message, or null.
#include <string>

#include "check.h"
#include "hybrid/cuda_driver.h"
#include "hybrid/cuda_kernels.h"
#include "hybrid/lane.h"
#include "isa.h"
#include "mapping.h"
#include "workspace.h"

#define MOEJAX_EXPORT extern "C" __attribute__((visibility("default")))

using namespace moejax;

template <typename Body>
static const char* report(Body body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

// Null past the last one.
MOEJAX_EXPORT const char* moejax_instruction_set(int index) {
  return size_t(index) < instruction_sets().size() ? instruction_sets()[index].name : nullptr;
}

MOEJAX_EXPORT const char* moejax_find_nodes() { return report(numa_nodes); }

MOEJAX_EXPORT const char* moejax_open_mapping(const char* path, int64_t tiles, int64_t tile_bytes,
                                              int32_t* handle) {
  return report([&] { *handle = open_mapping(path, tiles, tile_bytes); });
}

MOEJAX_EXPORT void moejax_close_mapping(int32_t handle) { close_mapping(handle); }

MOEJAX_EXPORT const char* moejax_release_matrices(int32_t handle, int64_t first, int64_t count) {
  return report([&] { find_mapping(handle)->release(first, count); });
}

// Reads all of a mapping once, on every thread.
MOEJAX_EXPORT const char* moejax_read_mapping(const char* isa, int threads, int32_t handle,
                                              int prefetch_bytes) {
  return report([&] {
    const auto mapping = find_mapping(handle);
    const int64_t lines = mapping->bytes().size() / 64, per_task = 1 << 14;
    Workspace workspace(isa, threads);
    workspace.pool().run(ceil_div(lines, per_task), [&](int task, int) {
      workspace.kernels.read_lines(mapping->bytes().data() + task * per_task * 64,
                                   std::min(per_task, lines - task * per_task), prefetch_bytes);
    });
  });
}

MOEJAX_EXPORT const char* moejax_open_cuda_driver() { return report(cuda_driver); }
MOEJAX_EXPORT const char* moejax_cuda_kernels() { return cuda_kernels().c_str(); }
MOEJAX_EXPORT void moejax_hold_lanes(int held) { hold_lanes(held); }
MOEJAX_EXPORT int moejax_outstanding_jobs() { return outstanding_jobs(); }
MOEJAX_EXPORT int moejax_marked_steps() { return marked_steps() % INT32_MAX; }

MOEJAX_EXPORT const char* moejax_last_failure() {
  thread_local std::string reason;
  reason = last_failure();
  return reason.c_str();
}

MOEJAX_EXPORT void moejax_start_timing() { start_timing(); }

MOEJAX_EXPORT const char* moejax_stop_timing() {
  thread_local std::string lines;
  lines = stop_timing();
  return lines.c_str();
}

MOEJAX_EXPORT const char* moejax_round(const char* isa, int threads, const Rounding* job) {
  return report([&] {
    const int first = job->half_bits[0], second = job->half_bits[1];
    check(first >= 3 && first <= 8 && (second == 0 || (second >= 3 && second <= 8)),
          "a plane must have from 1.5 to 4 bits");
    check(job->attempts >= 1, "rounding needs at least one attempt");
    Workspace workspace(isa, threads);
    const size_t bytes = size_t{3} * 64 * job->groups * kGroup;
    std::byte* scratch = workspace.allocate<std::byte>(bytes * threads).data();
    workspace.pool().run(job->tiles, [&](int tile, int thread) {
      workspace.kernels.round_tile(*job, tile, scratch + thread * bytes);
    });
  });
}
