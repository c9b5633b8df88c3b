#include "driver_double.h"

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <new>
#include <optional>
#include <stdexcept>
#include <thread>
#include <utility>

#include "ptx.h"

namespace double_of_cuda {
namespace {

enum Result {
  kOk = 0,
  kInvalid = 1,
  kNoDevice = 100,
  kNoContext = 201,
  kNotFound = 500,
  kNotPermitted = 800,
  kCapturing = 900
};
// Addresses with these bits set fault if the host uses them.
constexpr uint64_t kOnDevice = uint64_t{1} << 62, kPinned = uint64_t{1} << 61;

struct Stream {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  std::optional<Graph> capture;

  [[noreturn]] void run() {
    for (std::unique_lock lock(mutex);; changed.notify_all()) {
      changed.wait(lock, [&] { return !queue.empty(); });
      const auto work = queue.front();
      lock.unlock();
      work();
      lock.lock();
      queue.pop_front();
    }
  }
};

std::atomic<int> version{13000}, device_count{1};
std::atomic<uint64_t> sent;
std::atomic<unsigned> resident_blocks{3};
// Lock-free, so that the double adds no ordering of its own that could hide a race.
struct Allocation {
  std::atomic<uint64_t> start, end;
} allocations[512];
std::atomic<int> allocation_count;
std::atomic<void*> owned[512];  // For the leak sanitizer, which cannot follow a device address.
int the_context;
thread_local int contexts_pushed;
thread_local bool is_before_a_program;

uint64_t add_allocation(size_t bytes, uint64_t kind) {
  void* memory = std::memset(new (std::align_val_t{64}) char[bytes], 0xee, bytes);
  const int index = allocation_count.fetch_add(1, std::memory_order_relaxed);
  const uint64_t address = uint64_t(memory) | kind;
  owned[index].store(memory, std::memory_order_relaxed);
  allocations[index].start.store(address, std::memory_order_relaxed);
  allocations[index].end.store(address + bytes, std::memory_order_relaxed);
  return address;
}

bool is_allocated(uint64_t address, size_t bytes) {
  for (int i = allocation_count.load(std::memory_order_relaxed); i-- > 0;) {
    if (address >= allocations[i].start.load(std::memory_order_relaxed) &&
        address + bytes <= allocations[i].end.load(std::memory_order_relaxed)) {
      return true;
    }
  }
  return false;
}

void* resolve(uint64_t address, size_t bytes) {
  if (!is_allocated(address, bytes)) throw std::out_of_range("an illegal address on the device");
  return reinterpret_cast<void*>(address & ~(kOnDevice | kPinned));
}

Result may_call() { return contexts_pushed ? kOk : kNoContext; }
Result may_allocate() { return is_before_a_program ? may_call() : kNotPermitted; }

bool is_capturing(void* stream) {
  const std::lock_guard lock(static_cast<Stream*>(stream)->mutex);
  return static_cast<Stream*>(stream)->capture.has_value();
}

}  // namespace

void pretend(int driver_version, int devices) { version = driver_version, device_count = devices; }
void* allocate(size_t bytes) { return reinterpret_cast<void*>(add_allocation(bytes, kOnDevice)); }
void* contents(const void* device) { return resolve(uint64_t(device), 0); }
uint64_t bytes_sent() { return sent; }
void set_resident_blocks(unsigned count) { resident_blocks = count; }

void before_a_program(const std::function<void()>& work) {
  is_before_a_program = true;
  work();
  is_before_a_program = false;
}

void* new_stream() {
  auto* stream = new Stream;
  std::thread(&Stream::run, stream).detach();
  return stream;
}

void enqueue(void* handle, std::function<void()> work) {
  Stream& stream = *static_cast<Stream*>(handle);
  const std::lock_guard lock(stream.mutex);
  stream.capture ? stream.capture->push_back(work) : stream.queue.push_back(work);
  stream.changed.notify_all();
}

void synchronize(void* handle) {
  Stream& stream = *static_cast<Stream*>(handle);
  std::unique_lock lock(stream.mutex);
  stream.changed.wait(lock, [&] { return stream.queue.empty(); });
}

void begin_capture(void* stream) {
  const std::lock_guard lock(static_cast<Stream*>(stream)->mutex);
  static_cast<Stream*>(stream)->capture.emplace();
}

Graph end_capture(void* stream) {
  const std::lock_guard lock(static_cast<Stream*>(stream)->mutex);
  return *std::exchange(static_cast<Stream*>(stream)->capture, std::nullopt);
}

void replay(const Graph& graph, void* stream) {
  for (const auto& work : graph) enqueue(stream, work);
}

extern "C" {

int cuDriverGetVersion(int* result) { return *result = version, kOk; }
int cuInit(unsigned flags) { return flags ? kInvalid : device_count ? kOk : kNoDevice; }
int cuGetErrorName(int, const char** name) { return *name = "AN_ERROR_OF_THE_DOUBLE", kOk; }
int cuStreamGetCtx(void*, void** context) { return *context = &the_context, kOk; }
int cuCtxPushCurrent_v2(void* context) {
  return context == &the_context ? (++contexts_pushed, kOk) : kNoContext;
}
int cuCtxPopCurrent_v2(void**) { return contexts_pushed-- ? kOk : kNoContext; }

int cuModuleLoadData(void** module, const void* text) {
  static auto& modules = *new std::deque<std::map<std::string, ptx::Kernel>>;
  *module = &modules.emplace_back(ptx::parse(static_cast<const char*>(text)));
  return may_allocate();
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  auto& kernels = *static_cast<std::map<std::string, ptx::Kernel>*>(module);
  return kernels.contains(name) ? (*function = &kernels[name], may_allocate()) : kNotFound;
}

int cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  *memory = resolve(add_allocation(bytes, kPinned), bytes);
  return flags & 0x02 ? may_allocate() : kInvalid;
}

int cuMemHostGetDevicePointer_v2(uint64_t* device, void* host, unsigned flags) {
  *device = uint64_t(host) | kPinned;
  return flags == 0 && is_allocated(*device, 1) ? may_call() : kInvalid;
}

int cuStreamCreate(void** stream, unsigned flags) {
  *stream = new_stream();
  return flags == 0x01 ? may_allocate() : kInvalid;
}

int cuStreamSynchronize(void* stream) {
  return is_capturing(stream) ? kCapturing : (synchronize(stream), may_call());
}

int cuMemcpyDtoHAsync_v2(void* host, uint64_t device, size_t bytes, void* stream) {
  enqueue(stream, [=] { std::memcpy(host, resolve(device, bytes), bytes); });
  return may_call();
}

int cuMemcpyHtoDAsync_v2(uint64_t device, const void* host, size_t bytes, void* stream) {
  // From other memory the copy would not be asynchronous.
  if (!is_allocated(uint64_t(host) | kPinned, bytes)) return kInvalid;
  enqueue(stream, [=] { std::memcpy(resolve(device, bytes), host, bytes); });
  return may_call();
}

int cuMemsetD32Async(uint64_t device, unsigned value, size_t count, void* stream) {
  enqueue(stream, [=] {
    auto* words = static_cast<unsigned*>(resolve(device, 4 * count));
    for (size_t i = 0; i < count; ++i) std::atomic_ref(words[i]).store(value);
  });
  return may_call();
}

int cuLaunchKernel(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned, void* stream,
                   void** pointers, void** extra) {
  if (!grid_x || grid_y * grid_z * threads_y * threads_z != 1 || !threads || threads > 1024 ||
      extra) {
    return kInvalid;
  }
  const auto* kernel = static_cast<const ptx::Kernel*>(function);
  std::vector<uint8_t> parameters(kernel->parameter_offsets.back() +
                                  kernel->parameter_sizes.back());
  for (size_t i = 0; i < kernel->parameter_sizes.size(); ++i) {
    std::memcpy(&parameters[kernel->parameter_offsets[i]], pointers[i], kernel->parameter_sizes[i]);
  }
  const ptx::Memory memory = [](uint64_t address, bool write) -> uint32_t& {
    if (write && address & kPinned) sent.fetch_add(4, std::memory_order_relaxed);
    return *static_cast<uint32_t*>(resolve(address, 4));
  };
  enqueue(stream, [=] {
    std::vector<std::jthread> multiprocessors;
    for (unsigned first = 0, step = resident_blocks; first < step; ++first) {
      multiprocessors.emplace_back([&, first, step] {
        for (unsigned turn = first; turn < grid_x; turn += step) {
          ptx::run(*kernel, parameters, {grid_x - 1 - turn, grid_x, threads}, memory);
        }
      });
    }
  });
  return may_call();
}

}  // extern "C"

}  // namespace double_of_cuda
