#include "cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace moejax {
namespace {

constexpr int kOldestVersion = 12000;  // As JAX itself needs.
constexpr int kNoDevice = 100;

void* library() {
  void* handle = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!handle) throw std::runtime_error("no NVIDIA driver is installed: libcuda.so.1 is missing");
  return handle;
}

template <typename... Calls>
void find(Calls&... calls) {
  const auto find_one = [handle = library()](auto& call) {
    call.function = reinterpret_cast<decltype(call.function)>(dlsym(handle, call.name));
    if (!call.function) throw std::runtime_error(std::string("libcuda lacks ") + call.name);
  };
  (find_one(calls), ...);
}

CudaDriver open_driver() {
  CudaDriver d;
  find(d.version);
  int version = 0;
  d.version(&version);
  if (version < kOldestVersion) {
    throw std::runtime_error("the NVIDIA driver is too old: it supports CUDA " +
                             std::to_string(version / 1000) + "." +
                             std::to_string(version % 1000 / 10) + ", and 12.0 is needed");
  }
  find(d.init, d.context_of, d.push_context, d.pop_context, d.load_module, d.find_function,
       d.allocate_pinned, d.device_address, d.launch, d.create_stream, d.synchronize,
       d.copy_to_host, d.copy_to_device, d.set_words);
  d.init(0);
  return d;
}

}  // namespace

const CudaDriver& cuda_driver() {
  static const CudaDriver driver = open_driver();
  return driver;
}

void throw_driver_error(const char* call, int result) {
  if (result == kNoDevice) throw std::runtime_error("the NVIDIA driver finds no GPU");
  DriverCall<int, const char**> name_of{"cuGetErrorName"};
  find(name_of);
  const char* name = nullptr;
  name_of.function(result, &name);
  throw std::runtime_error(std::string(call) + " failed with " +
                           (name ? name : "error " + std::to_string(result)));
}

}  // namespace moejax
