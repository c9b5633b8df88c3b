// What Python calls directly, through ctypes. Functions that can fail return a message, or null.
#include <string>

#include "check.h"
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

MOEJAX_EXPORT const char* moejax_open_mapping(const char* path, int32_t* handle) {
  return report([&] { *handle = open_mapping(path); });
}

MOEJAX_EXPORT void moejax_close_mapping(int32_t handle) { close_mapping(handle); }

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
