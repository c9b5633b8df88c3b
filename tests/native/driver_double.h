// A double of libcuda: asynchronous streams, graphs that are recorded and replayed, and the rules
// of NVIDIA's documentation that the transport must keep. Device addresses are not the host's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace double_of_cuda {

using Graph = std::vector<std::function<void()>>;

void pretend(int driver_version, int devices);
void* new_stream();
void* allocate(size_t bytes);
// What a device address stands for. Only a stream's own work may use it while that stream is busy.
void* contents(const void* device);

void enqueue(void* stream, std::function<void()> work);
void synchronize(void* stream);
void begin_capture(void* stream);
Graph end_capture(void* stream);
void replay(const Graph& graph, void* stream);

// Pinned memory, modules and streams are refused except to a thread that is running this.
void before_a_program(const std::function<void()>& work);
// How many of a kernel's blocks run at once. The last ones start first.
void set_resident_blocks(unsigned count);

// Bytes that kernels have written to pinned memory.
uint64_t bytes_sent();

}  // namespace double_of_cuda
