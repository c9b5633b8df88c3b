// The calls of NVIDIA's driver that the transport makes. Building needs no CUDA toolkit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moejax {

// A call that throws, with its own name and the error's, unless it succeeds.
template <typename... Arguments>
struct DriverCall {
  const char* name;
  int (*function)(Arguments...) = nullptr;

  void operator()(Arguments... arguments) const;
};

struct CudaDriver {
  using Handle = void*;  // Of a context, stream, module or function.
  static constexpr unsigned kMapped = 0x02, kNonBlocking = 0x01;

  DriverCall<int*> version{"cuDriverGetVersion"};
  DriverCall<unsigned> init{"cuInit"};
  DriverCall<Handle, Handle*> context_of{"cuStreamGetCtx"};
  DriverCall<Handle> push_context{"cuCtxPushCurrent_v2"};
  DriverCall<Handle*> pop_context{"cuCtxPopCurrent_v2"};
  DriverCall<Handle*, const void*> load_module{"cuModuleLoadData"};
  DriverCall<Handle*, Handle, const char*> find_function{"cuModuleGetFunction"};
  DriverCall<void**, size_t, unsigned> allocate_pinned{"cuMemHostAlloc"};
  DriverCall<uint64_t*, void*, unsigned> device_address{"cuMemHostGetDevicePointer_v2"};
  DriverCall<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
             void**, void**>
      launch{"cuLaunchKernel"};
  DriverCall<Handle*, unsigned> create_stream{"cuStreamCreate"};
  DriverCall<Handle> synchronize{"cuStreamSynchronize"};
  DriverCall<void*, uint64_t, size_t, Handle> copy_to_host{"cuMemcpyDtoHAsync_v2"};
  DriverCall<uint64_t, const void*, size_t, Handle> copy_to_device{"cuMemcpyHtoDAsync_v2"};
  DriverCall<uint64_t, unsigned, size_t, Handle> set_words{"cuMemsetD32Async"};
};

// Opens libcuda. Throws, saying what is missing, if there is no driver, an old one, or no GPU.
const CudaDriver& cuda_driver();

[[noreturn]] void throw_driver_error(const char* call, int result);

template <typename... Arguments>
void DriverCall<Arguments...>::operator()(Arguments... arguments) const {
  if (const int result = function(arguments...)) throw_driver_error(name, result);
}

}  // namespace moejax
