// Calls an FFI handler as XLA does.
#pragma once

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "xla/ffi/api/c_api.h"

struct XLA_FFI_Error {
  std::string message;
};

struct XLA_FFI_ExecutionContext {
  void* stream;
  int32_t device;
};

struct Buffer {
  XLA_FFI_DataType type;
  std::vector<int64_t> shape;
  void* data;
};

using Attribute = std::variant<int32_t, float, bool, std::string, std::vector<int32_t>>;

// Returns the handler's error message, or nothing.
inline std::string call(XLA_FFI_Handler* handler, XLA_FFI_ExecutionContext context,
                        std::vector<Buffer> operands, std::vector<Buffer> results,
                        std::map<std::string, Attribute> attributes,
                        XLA_FFI_ExecutionStage stage = XLA_FFI_ExecutionStage_EXECUTE) {
  XLA_FFI_Api api{};
  api.struct_size = XLA_FFI_Api_STRUCT_SIZE;
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* a) {
    return new XLA_FFI_Error{a->message};
  };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* a) -> XLA_FFI_Error* {
    return a->stream = a->ctx->stream, nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* a) -> XLA_FFI_Error* {
    return a->device_ordinal = a->ctx->device, nullptr;
  };

  constexpr int kMost = 16;
  XLA_FFI_Buffer buffers[2][kMost];
  void *buffer_pointers[2][kMost], *attribute_pointers[kMost];
  XLA_FFI_ArgType operand_types[kMost];
  XLA_FFI_RetType result_types[kMost];
  for (int side = 0; side < 2; ++side) {
    for (int i = 0; Buffer& each : side ? results : operands) {
      buffers[side][i] = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr,          each.type, each.data,
                          int64_t(each.shape.size()), each.shape.data()};
      buffer_pointers[side][i] = &buffers[side][i];
      operand_types[i] = XLA_FFI_ArgType_BUFFER;
      result_types[i++] = XLA_FFI_RetType_BUFFER;
    }
  }

  XLA_FFI_ByteSpan names[kMost], *name_pointers[kMost], strings[kMost];
  XLA_FFI_AttrType types[kMost];
  XLA_FFI_Scalar scalars[kMost];
  XLA_FFI_Array arrays[kMost];
  for (int i = 0; auto& [name, value] : attributes) {
    name_pointers[i] = &(names[i] = {name.data(), name.size()});
    if (auto* text = std::get_if<std::string>(&value)) {
      types[i] = XLA_FFI_AttrType_STRING;
      attribute_pointers[i] = &(strings[i] = {text->data(), text->size()});
    } else if (auto* numbers = std::get_if<std::vector<int32_t>>(&value)) {
      types[i] = XLA_FFI_AttrType_ARRAY;
      attribute_pointers[i] =
          &(arrays[i] = {XLA_FFI_DataType_S32, numbers->size(), numbers->data()});
    } else {
      constexpr XLA_FFI_DataType kTypes[] = {XLA_FFI_DataType_S32, XLA_FFI_DataType_F32,
                                             XLA_FFI_DataType_PRED};
      void* scalar = std::visit([](auto& each) -> void* { return &each; }, value);
      types[i] = XLA_FFI_AttrType_SCALAR;
      attribute_pointers[i] = &(scalars[i] = {kTypes[value.index()], scalar});
    }
    ++i;
  }

  XLA_FFI_CallFrame frame{};
  frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  frame.api = &api;
  frame.ctx = &context;
  frame.stage = stage;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(operands.size()), operand_types,
                buffer_pointers[0]};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()), result_types,
                buffer_pointers[1]};
  frame.attrs = {
      XLA_FFI_Attrs_STRUCT_SIZE, nullptr, int64_t(attributes.size()), types, name_pointers,
      attribute_pointers};
  XLA_FFI_Error* error = handler(&frame);
  const std::string message = error ? error->message : "";
  delete error;
  return message;
}
