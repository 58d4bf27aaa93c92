// Lets XLA's CPU call the launcher as a GPU would: with a stream, and with arrays on a "device".
//
// Each array is copied to an allocation of its exact size, which AddressSanitizer then guards.
// Results start as NaNs, so that any which is not written shows.
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Handler *initialize_handler, *execute_handler;
intptr_t stream = 1;
}

namespace {

struct Copy {
  XLA_FFI_Buffer buffer;
  void* original;
  size_t bytes;

  Copy(void* of, bool result) : buffer(*static_cast<XLA_FFI_Buffer*>(of)), original(buffer.data) {
    bytes = buffer.dtype == XLA_FFI_DataType_S8 ? 1 : buffer.dtype == XLA_FFI_DataType_BF16 ? 2 : 4;
    for (int axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
    buffer.data = std::malloc(bytes);
    result ? std::memset(buffer.data, 0xff, bytes) : std::memcpy(buffer.data, original, bytes);
  }
  ~Copy() { std::free(buffer.data); }
};

XLA_FFI_Error* GetStream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = reinterpret_cast<void*>(stream);
  return nullptr;
}

}  // namespace

extern "C" XLA_FFI_Error* bridge(XLA_FFI_CallFrame* given) {
  if (given->extension_start) return execute_handler(given);  // a question about the handler
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = GetStream;
  XLA_FFI_CallFrame frame = *given;
  std::vector<std::unique_ptr<Copy>> copies;
  std::vector<void*> buffers;
  for (int i = 0; i < frame.args.size + frame.rets.size; ++i) {
    const bool result = i >= frame.args.size;
    void* buffer = result ? frame.rets.rets[i - frame.args.size] : frame.args.args[i];
    buffers.push_back(&copies.emplace_back(new Copy(buffer, result))->buffer);
  }
  frame.api = &api, frame.args.args = buffers.data(), frame.rets.rets = &buffers[frame.args.size];
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = initialize_handler(&frame)) return error;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (XLA_FFI_Error* error = execute_handler(&frame)) return error;
  for (size_t i = frame.args.size; i < copies.size(); ++i) {
    std::memcpy(copies[i]->original, copies[i]->buffer.data, copies[i]->bytes);
  }
  return nullptr;
}
