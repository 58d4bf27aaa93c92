// The calls that XLA makes: each checks its shapes, and divides the work among threads.
#include <sys/mman.h>

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "parallel.h"
#include "pool.h"
#include "product.h"
#include "transpose.h"
#include "xla/ffi/api/ffi.h"

namespace partition {
namespace {

namespace ffi = xla::ffi;
using Table = ffi::BufferR2<ffi::S32>;
template <size_t Rank>
using Floats = ffi::Buffer<ffi::F32, Rank>;
template <size_t Rank>
using Result = ffi::Result<Floats<Rank>>;

// A float that only passes through costs about as much as this many multiply-adds.
constexpr double kMoveCost = 16;

template <typename Buffer>
bool Is(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), buffer.dimensions().begin());
}

template <typename Buffer>
int64_t Axis(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

ffi::Error Mismatch() {
  return ffi::Error::InvalidArgument("partition's kernel got shapes or a build that do not fit");
}

// A result's memory is often fresh, and faulting it in by small pages can cost more than the
// arithmetic. The range is rounded outwards, since its ragged ends alone take a thousand faults.
// Advice changes no content, and a refusal is ignored.
template <size_t Rank>
float* Output(Result<Rank>& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(result->typed_data());
  const uintptr_t begin = start & -kHugePage;
  const uintptr_t end = (start + result->size_bytes() + kHugePage - 1) & -kHugePage;
  if (result->size_bytes() >= kHugePage / 2)
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return result->typed_data();
}

// What the three products share: x and dx, w and dw, and y and dy have one shape each.
class Call {
 public:
  Call(ffi::ThreadPool& pool, int32_t threads, int32_t build, const Table& table,
       const Floats<3>& x, const Floats<4>& w, const Floats<3>& y)
      : shape{Axis(w, 0), Axis(w, 1), Axis(x, 0), Axis(w, 2), Axis(w, 3), Axis(x, 2)},
        product(ProductAt(build)),
        valid(product && Is(table, {shape.sites, shape.taps}) && Axis(x, 1) == shape.channels &&
              Is(y, {shape.sites, shape.features, shape.batch})),
        workers(pool, threads, w.element_count() * (shape.batch + kMoveCost)),
        stride_(shape.features * shape.batch + 32),  // a gap, so that no cache line is shared
        scratch_(valid ? workers.count() * stride_ : 0) {}

  float* Scratch(int64_t worker) { return scratch_.data() + worker * stride_; }

  const Shape shape;
  const Product* const product;
  const bool valid;
  Workers workers;

 private:
  const int64_t stride_;
  std::vector<float> scratch_;
};

ffi::Error Forward(ffi::ThreadPool pool, int32_t threads, int32_t build, Table table, Floats<3> x,
                   Floats<4> w, Floats<2> bias, Result<3> y) {
  Call call(pool, threads, build, table, x, w, *y);
  if (!call.valid || !Is(bias, {call.shape.sites, call.shape.features})) return Mismatch();
  float* out = Output(y);
  call.workers.For(call.shape.sites, 64, [&](Range sites, int64_t worker) {
    call.product->forward(call.shape, table.typed_data(), x.typed_data(), w.typed_data(),
                          bias.typed_data(), out, sites, call.Scratch(worker));
  });
  return ffi::Error::Success();
}

// Each task owns a range of dx, so there are no atomics, and the order of every sum is fixed.
ffi::Error InputGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, Table table,
                         Floats<4> w, Floats<3> dy, Result<3> dx) {
  Call call(pool, threads, build, table, *dx, w, dy);
  if (!call.valid) return Mismatch();
  const Shape& shape = call.shape;
  std::vector<Range> reach(shape.sites);
  for (int64_t s = 0; s < shape.sites; ++s) {
    const int32_t* taps = table.typed_data() + s * shape.taps;
    uint32_t lowest = UINT32_MAX;  // unsigned, so that absent taps are the largest
    int32_t highest = -1;
    for (int64_t t = 0; t < shape.taps; ++t) {
      lowest = std::min<uint32_t>(lowest, taps[t]);
      highest = std::max(highest, taps[t]);
    }
    reach[s] = {lowest, int64_t{highest} + 1};
  }
  float* out = Output(dx);
  call.workers.For(shape.inputs, 32, [&](Range inputs, int64_t worker) {
    call.product->input_gradient(shape, table.typed_data(), reach.data(), w.typed_data(),
                                 dy.typed_data(), out, inputs, call.Scratch(worker));
  });
  return ffi::Error::Success();
}

ffi::Error WeightGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, Table table,
                          Floats<3> x, Floats<3> dy, Result<4> dw, Result<2> dbias) {
  Call call(pool, threads, build, table, x, *dw, dy);
  if (!call.valid || !Is(*dbias, {call.shape.sites, call.shape.features})) return Mismatch();
  float* out = Output(dw);
  call.workers.For(call.shape.sites, 64, [&](Range sites, int64_t worker) {
    call.product->weight_gradient(call.shape, table.typed_data(), x.typed_data(), dy.typed_data(),
                                  out, dbias->typed_data(), sites, call.Scratch(worker));
  });
  return ffi::Error::Success();
}

Pool MakePool(bool largest, const Table& table, const Floats<3>& x) {
  return {table.typed_data(), x.typed_data(),          Axis(table, 0), Axis(table, 1),
          Axis(x, 0),         Axis(x, 1) * Axis(x, 2), largest};
}

ffi::Error PoolForward(ffi::ThreadPool pool, int32_t threads, bool largest, Table table,
                       Floats<3> x, Result<3> y) {
  const Pool call = MakePool(largest, table, x);
  if (!Is(*y, {call.sites, Axis(x, 1), Axis(x, 2)})) return Mismatch();
  float* out = Output(y);
  Workers workers(pool, threads, y->element_count() * call.taps * kMoveCost);
  workers.For(call.sites, 64, [&](Range sites, int64_t) { call.Forward(out, sites); });
  return ffi::Error::Success();
}

ffi::Error PoolGradient(ffi::ThreadPool pool, int32_t threads, bool largest, Table table,
                        Floats<3> x, Floats<3> dy, Result<3> dx) {
  const Pool call = MakePool(largest, table, x);
  if (!Is(dy, {call.sites, Axis(x, 1), Axis(x, 2)}) ||
      !Is(*dx, {call.inputs, Axis(x, 1), Axis(x, 2)}))
    return Mismatch();
  float* out = Output(dx);
  constexpr int64_t kStrip = 64;  // floats, so that threads seldom meet in a cache line
  Workers workers(pool, threads, dy.element_count() * call.taps * kMoveCost);
  workers.For((call.width + kStrip - 1) / kStrip, 1, [&](Range strips, int64_t) {
    call.Gradient(dy.typed_data(), out,
                  {strips.begin * kStrip, std::min(strips.end * kStrip, call.width)});
  });
  return ffi::Error::Success();
}

ffi::Error Transposed(ffi::ThreadPool pool, int32_t threads, Floats<2> x, Result<2> y) {
  const int64_t rows = Axis(x, 0), columns = Axis(x, 1);
  if (!Is(*y, {columns, rows})) return Mismatch();
  float* out = Output(y);
  // Blocks are taken along the longer axis, so both sides are swept once.
  constexpr int64_t kBlock = 64;
  const int64_t down = (rows + kBlock - 1) / kBlock, across = (columns + kBlock - 1) / kBlock;
  Workers(pool, threads, x.element_count() * kMoveCost)
      .For(down * across, 64, [&](Range blocks, int64_t) {
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          const int64_t i = kBlock * (down > across ? block / across : block % down);
          const int64_t j = kBlock * (down > across ? block % across : block / down);
          Transpose(x.typed_data() + i * columns + j, columns, out + j * rows + i, rows,
                    std::min(kBlock, rows - i), std::min(kBlock, columns - j));
        }
      });
  return ffi::Error::Success();
}

auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int32_t>("threads"); }
auto BindProduct() { return Bind().Attr<int32_t>("build").Arg<Table>(); }
auto BindPool() { return Bind().Attr<bool>("largest").Arg<Table>().Arg<Floats<3>>(); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* partition_build_name(int index) { return ProductName(index); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    partition_forward, Forward,
    BindProduct().Arg<Floats<3>>().Arg<Floats<4>>().Arg<Floats<2>>().Ret<Floats<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_input_gradient, InputGradient,
                              BindProduct().Arg<Floats<4>>().Arg<Floats<3>>().Ret<Floats<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    partition_weight_gradient, WeightGradient,
    BindProduct().Arg<Floats<3>>().Arg<Floats<3>>().Ret<Floats<4>>().Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_pool, PoolForward, BindPool().Ret<Floats<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_pool_gradient, PoolGradient,
                              BindPool().Arg<Floats<3>>().Ret<Floats<3>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_transpose, Transposed,
                              Bind().Arg<Floats<2>>().Ret<Floats<2>>());

#pragma GCC visibility pop

}  // namespace partition
