// XLA maps one block for all the temporary values of a program, afresh for each run. Faulting that
// in by small pages takes a fifth of a training step.
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <string>

#include "handlers.h"

namespace partition {
namespace {

// Asks for huge pages in the whole mapping that holds `result`, which is such a value.
ffi::Error HugePages(ffi::ThreadPool, int32_t, int32_t, Result<1> result) {
  std::fill_n(result->typed_data(), result->element_count(), 0.0f);
  const auto at = reinterpret_cast<uintptr_t>(result->typed_data());
  std::ifstream mappings("/proc/self/maps");
  uintptr_t begin = 0, end = 0;
  for (std::string line; end <= at && std::getline(mappings, line);) {
    std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR, &begin, &end);
  }
  if (begin <= at && at < end) AskForHugePages(begin, end);
  return ffi::Error::Success();
}

// Its result is its operand, in the same memory. XLA cannot fuse anything across it.
ffi::Error Held(ffi::ThreadPool, int32_t, int32_t, AnyFloats x, ffi::Result<AnyFloats> y) {
  return x.untyped_data() == y->untyped_data() ? ffi::Error::Success() : Mismatch();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_huge_pages, HugePages, Bind(HugePages));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_held, Held, Bind(Held));

#pragma GCC visibility pop

}  // namespace partition
