// Launches a compiled kernel for XLA. Its parameters are the call's operands, results and `sizes`.
#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

// The driver's handles are opaque pointers, and its results are numbers, with 0 for success.
using Handle = void*;
constexpr int kMaxDynamicSharedSizeBytes = 8;  // of CUfunction_attribute

struct Driver {
  int (*cuGetErrorString)(int, const char**);
  int (*cuStreamGetCtx)(Handle, Handle*);
  int (*cuCtxPushCurrent_v2)(Handle);
  int (*cuCtxPopCurrent_v2)(Handle*);
  int (*cuModuleLoadData)(Handle*, const void*);
  int (*cuModuleGetFunction)(Handle*, Handle, const char*);
  int (*cuFuncSetAttribute)(Handle, int, int);
  int (*cuLaunchKernel)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        Handle, void**, void**);
} driver;

ffi::Error Failure(const char* call, int status) {
  const char* text = nullptr;
  driver.cuGetErrorString(status, &text);
  return ffi::Error::Internal(std::string("partition's CUDA kernel: ") + call + " failed: " +
                              (text ? text : "error " + std::to_string(status)));
}

#define CALL(function, ...) \
  if (const int status = driver.function(__VA_ARGS__)) return Failure(#function, status)

struct Kernel {
  std::string_view cubin, digest, entry;
  int32_t shared_bytes;
};

// Each kernel is loaded once into each context, and stays there.
ffi::Error Find(Handle context, const Kernel& kernel, Handle* function) {
  using Loaded = std::map<std::string, Handle, std::less<>>;
  static std::mutex mutex;
  static auto& contexts = *new std::map<Handle, Loaded>;
  {
    const std::lock_guard lock(mutex);
    const Loaded& loaded = contexts[context];
    if (const auto found = loaded.find(kernel.digest); found != loaded.end()) {
      *function = found->second;
      return ffi::Error::Success();
    }
  }
  // Without the lock: loading waits for its device, which may wait for another device's launch.
  Handle module;
  const std::string aligned(kernel.cubin);
  CALL(cuModuleLoadData, &module, aligned.data());
  CALL(cuModuleGetFunction, function, module, std::string(kernel.entry).c_str());
  CALL(cuFuncSetAttribute, *function, kMaxDynamicSharedSizeBytes, kernel.shared_bytes);
  const std::lock_guard lock(mutex);
  contexts[context].emplace(kernel.digest, *function);
  return ffi::Error::Success();
}

// Calls use(function) while the stream's context is the thread's current one.
template <typename Use>
ffi::Error With(Handle stream, const Kernel& kernel, Use use) {
  if (!driver.cuLaunchKernel) {
    return ffi::Error::Internal("partition's CUDA kernel was compiled for a GPU that is not there");
  }
  Handle context, function;
  CALL(cuStreamGetCtx, stream, &context);
  CALL(cuCtxPushCurrent_v2, context);
  ffi::Error error = Find(context, kernel, &function);
  if (error.success()) error = use(function);
  CALL(cuCtxPopCurrent_v2, &context);
  return error;
}

// XLA calls this before a program starts, when no collective is under way that loading could block.
ffi::Error Initialize(Handle stream, std::string_view cubin, std::string_view digest,
                      std::string_view entry, int32_t shared_bytes, int32_t, int32_t,
                      ffi::Span<const int32_t>, ffi::RemainingArgs, ffi::RemainingRets) {
  return With(stream, {cubin, digest, entry, shared_bytes},
              [](Handle) { return ffi::Error::Success(); });
}

ffi::Error Execute(Handle stream, std::string_view cubin, std::string_view digest,
                   std::string_view entry, int32_t shared_bytes, int32_t blocks, int32_t threads,
                   ffi::Span<const int32_t> sizes, ffi::RemainingArgs operands,
                   ffi::RemainingRets results) {
  std::vector<void*> arrays, parameters;
  for (size_t i = 0; i < operands.size(); ++i) {
    arrays.push_back(operands.get<ffi::AnyBuffer>(i)->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    arrays.push_back(results.get<ffi::AnyBuffer>(i).value()->untyped_data());
  }
  for (void*& array : arrays) {
    if (reinterpret_cast<uintptr_t>(array) % 16) {
      return ffi::Error::InvalidArgument("partition's CUDA kernel got a misaligned array");
    }
    parameters.push_back(&array);
  }
  for (const int32_t& size : sizes) parameters.push_back(const_cast<int32_t*>(&size));
  return With(stream, {cubin, digest, entry, shared_bytes}, [&](Handle function) {
    CALL(cuLaunchKernel, function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream,
         parameters.data(), nullptr);
    return ffi::Error::Success();
  });
}

template <ffi::ExecutionStage stage>
auto Bind() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<Handle>>()
      .template Attr<std::string_view>("cubin")
      .template Attr<std::string_view>("digest")
      .template Attr<std::string_view>("entry")
      .template Attr<int32_t>("shared_bytes")
      .template Attr<int32_t>("blocks")
      .template Attr<int32_t>("threads")
      .template Attr<ffi::Span<const int32_t>>("sizes")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

#pragma GCC visibility push(default)

// Gives the reason for a failure, or null.
extern "C" const char* partition_open_driver(const char* path) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return dlerror();
  Driver found;
#define FIND(function)                                                              \
  found.function = reinterpret_cast<decltype(found.function)>(dlsym(library, #function)); \
  if (!found.function) return "the driver has no " #function
  FIND(cuGetErrorString);
  FIND(cuStreamGetCtx);
  FIND(cuCtxPushCurrent_v2);
  FIND(cuCtxPopCurrent_v2);
  FIND(cuModuleLoadData);
  FIND(cuModuleGetFunction);
  FIND(cuFuncSetAttribute);
  FIND(cuLaunchKernel);
  driver = found;
  return nullptr;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_initialize, Initialize,
                              Bind<ffi::ExecutionStage::kInitialize>(),
                              {ffi::Traits::kCmdBufferCompatible});
// It only launches, so XLA may record it in a CUDA graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_execute, Execute, Bind<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop
