// What the cpu backend's handlers share. Each checks its buffers' shapes, then calls one operation.
#pragma once

#include "binding.h"
#include "workspace.h"

namespace moejax {

template <typename Buffer>
auto* at_layer(const Buffer& stack, const Ints<0>& layer) {
  const int index = *layer.typed_data();
  check(index >= 0 && index < size(stack, 0), "a layer is out of range");
  return stack.typed_data() + stack.element_count() / size(stack, 0) * index;
}

// Makes a handler from an operation's signature. Each also takes `isa` and `threads`.
template <typename... Parameters>
ffi::Ffi* make_handler(void (*operation)(Workspace&, Parameters...), Names names = {}) {
  const auto function = [operation](std::string_view isa, int32_t threads, Parameters... rest) {
    return guarded([&] {
      Workspace workspace(isa, threads);
      operation(workspace, rest...);
    });
  };
  return Binder<Parameters...>::bind(
      ffi::Ffi::Bind().Attr<std::string_view>("isa").Attr<int32_t>("threads"), names.begin(),
      function, {});
}

}  // namespace moejax
