// What all XLA FFI handlers share: checks of their buffers, and binding by a function's signature.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>

#include "check.h"
#include "xla/ffi/api/ffi.h"

namespace moejax {

namespace ffi = xla::ffi;

template <int Rank>
using Floats = ffi::Buffer<ffi::F32, Rank>;
template <int Rank>
using Ints = ffi::Buffer<ffi::S32, Rank>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

template <typename Buffer>
int size(const Buffer& buffer, int axis) {
  check(buffer.dimensions()[axis] < 1 << 24, "an axis is longer than 2^24");
  return buffer.dimensions()[axis];
}

template <typename Buffer>
auto span(const Buffer& buffer) {
  return std::span(buffer.typed_data(), buffer.element_count());
}

// Returns the buffer's data, once it is known to have this shape.
template <typename Buffer>
auto* shaped(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  check(std::ranges::equal(buffer.dimensions(), shape), "an array has the wrong shape");
  return buffer.typed_data();
}

using Names = std::initializer_list<const char*>;
using Traits = std::initializer_list<ffi::Traits>;

// Binds each parameter in turn as a result, an argument, or an attribute with the next name.
template <typename... Parameters>
struct Binder {
  static ffi::Ffi* bind(auto&& binding, const char* const*, auto function, Traits traits) {
    return std::move(binding).To(function, traits).release();
  }
};

template <typename First, typename... Rest>
struct Binder<First, Rest...> {
  static ffi::Ffi* bind(auto&& binding, const char* const* names, auto function, Traits traits) {
    using Next = Binder<Rest...>;
    if constexpr (std::is_same_v<First, ffi::RemainingArgs>) {
      return Next::bind(std::move(binding).RemainingArgs(), names, function, traits);
    } else if constexpr (std::is_same_v<First, ffi::RemainingRets>) {
      return Next::bind(std::move(binding).RemainingRets(), names, function, traits);
    } else if constexpr (requires(First result) { *result; }) {
      using Buffer = std::decay_t<decltype(*std::declval<First>())>;
      return Next::bind(std::move(binding).template Ret<Buffer>(), names, function, traits);
    } else if constexpr (requires(First buffer) { buffer.dimensions(); }) {
      return Next::bind(std::move(binding).template Arg<First>(), names, function, traits);
    } else {
      return Next::bind(std::move(binding).template Attr<First>(*names), names + 1, function,
                        traits);
    }
  }
};

template <typename Body>
ffi::Error guarded(const Body& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace moejax

#define MOEJAX_HANDLER(symbol, ...)                                        \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol( \
      XLA_FFI_CallFrame* frame) {                                          \
    using namespace moejax;                                                \
    static auto* handler = __VA_ARGS__;                                    \
    return handler->Call(frame);                                           \
  }
