// What the calls from XLA share. Each checks its shapes, and divides the work among threads.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <initializer_list>
#include <type_traits>

#include "product.h"
#include "xla/ffi/api/ffi.h"

namespace partition {

namespace ffi = xla::ffi;
template <size_t Rank>
using Indices = ffi::Buffer<ffi::S32, Rank>;
using Entries = ffi::Buffer<ffi::S32>;  // [sites, taps], or [connections] beside their starts
using AnyFloats = ffi::Buffer<ffi::F32>;
template <size_t Rank>
using Floats = ffi::Buffer<ffi::F32, Rank>;
template <size_t Rank>
using Result = ffi::Result<Floats<Rank>>;

// A float that only passes through costs about as much as this many multiply-adds.
constexpr double kMoveCost = 16;

template <typename Buffer>
bool Is(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto axes = buffer.dimensions();
  return std::equal(shape.begin(), shape.end(), axes.begin(), axes.end());
}

template <typename Buffer>
int64_t Axis(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

// Whether `x` has that many sites, each of the shape of those in `like`.
inline bool Has(const Floats<3>& x, int64_t sites, const Floats<3>& like) {
  return Is(x, {sites, Axis(like, 1), Axis(like, 2)});
}

// Whether `starts` divides the first of `entries` entries, or fewer, into `rows` rows.
inline bool Divides(const Indices<1>& starts, int64_t rows, int64_t entries) {
  const int32_t* at = starts.typed_data();
  return Is(starts, {rows + 1}) && at[0] == 0 && at[rows] <= entries &&
         std::is_sorted(at, at + rows + 1);
}

inline ffi::Error Mismatch() {
  return ffi::Error::InvalidArgument("partition's kernel got shapes or a build that do not fit");
}

// Advice changes no content, and a refusal is ignored.
inline void AskForHugePages([[maybe_unused]] uintptr_t begin, [[maybe_unused]] uintptr_t end) {
#ifdef MADV_HUGEPAGE
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// A result's memory is often fresh, and faulting it in by small pages can cost more than the
// arithmetic. The range is rounded outwards, since its ragged ends alone take a thousand faults.
template <typename Buffer>
float* Output(ffi::Result<Buffer>& result) {
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(result->untyped_data());
  const uintptr_t end = (start + result->size_bytes() + kHugePage - 1) & -kHugePage;
  if (result->size_bytes() >= kHugePage / 2) AskForHugePages(start & -kHugePage, end);
  return static_cast<float*>(result->untyped_data());
}

constexpr int64_t kLine = 16;  // floats

// The next start of a cache line. A vector that straddles two takes twice as long to load.
inline float* Aligned(float* at) {
  return at + -reinterpret_cast<uintptr_t>(at) / sizeof(float) % kLine;
}

// Calls fill(some, to) for the sites of `range` that lie in the part, and for those in the halo.
template <typename Fill>
void ForEachPiece(Range range, int64_t split, int64_t width, float* part, float* halo, Fill fill) {
  const int64_t cut = std::clamp(split, range.begin, range.end);
  if (range.begin < cut) fill(Range{range.begin, cut}, part + range.begin * width);
  if (cut < range.end) fill(Range{cut, range.end}, halo + (cut - split) * width);
}

template <typename Parameter>
constexpr bool kIsResult = false;
template <typename Buffer>
constexpr bool kIsResult<ffi::Result<Buffer>> = true;

// Binds each parameter by its type. A number is an attribute, and takes the next of the `names`.
template <typename Parameter, typename... Rest, typename Binding>
auto BindEach(Binding&& binding, const char* const* names) {
  auto bind = [&] {
    if constexpr (std::is_arithmetic_v<Parameter>) {
      return std::move(binding).template Attr<Parameter>(*names);
    } else if constexpr (kIsResult<Parameter>) {
      return std::move(binding).template Ret<std::decay_t<decltype(*std::declval<Parameter>())>>();
    } else {
      return std::move(binding).template Arg<Parameter>();
    }
  };
  if constexpr (sizeof...(Rest) == 0) return bind();
  else return BindEach<Rest...>(bind(), names + std::is_arithmetic_v<Parameter>);
}

// XLA's binding for a handler, from its signature and the names of its own options.
template <typename... Parameters>
auto Bind(ffi::Error (*)(ffi::ThreadPool, Parameters...), const char* option = nullptr,
          const char* second_option = nullptr) {
  const char* const names[] = {"threads", "build", option, second_option};
  return BindEach<Parameters...>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(), names);
}

}  // namespace partition
