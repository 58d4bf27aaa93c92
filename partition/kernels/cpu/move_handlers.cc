// The calls that only move values: pooling and transposition.
#include "handlers.h"
#include "parallel.h"
#include "product.h"
#include "row_ranges.h"

namespace partition {
namespace {

Pool MakePool(bool largest, const Indices<2>& table, const Floats<3>& x, const Floats<3>& halo) {
  const Inputs inputs{
      {0, Axis(x, 0) + Axis(halo, 0)}, Axis(x, 0), x.typed_data(), halo.typed_data()};
  return {table.typed_data(), inputs, Axis(table, 1), Axis(x, 1) * Axis(x, 2), largest};
}

ffi::Error PoolForward(ffi::ThreadPool pool, int32_t threads, int32_t build, bool largest,
                       Indices<2> table, Floats<3> x, Floats<3> halo, Result<3> y) {
  const Pool call = MakePool(largest, table, x, halo);
  const Product* product = ProductAt(build);
  if (!product || !Has(*y, Axis(table, 0), x) || !Has(halo, Axis(halo, 0), x)) return Mismatch();
  float* out = Output(y);
  Workers workers(pool, threads, y->element_count() * call.taps * kMoveCost);
  workers.For(Axis(table, 0), 64, [&](Range sites, int64_t) { product->pool(call, out, sites); });
  return ffi::Error::Success();
}

// Only a maximum reads `x` and `halo`.
ffi::Error PoolGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, bool largest,
                        Indices<2> table, Floats<3> x, Floats<3> halo, Floats<3> dy, Result<3> dx,
                        Result<3> dhalo) {
  const Pool call = largest ? MakePool(true, table, x, halo) : MakePool(false, table, *dx, *dhalo);
  const Product* product = ProductAt(build);
  const int64_t split = Axis(*dx, 0), rest = Axis(*dhalo, 0);
  if (!product || !Has(dy, Axis(table, 0), *dx) || !Has(*dhalo, rest, *dx) ||
      (largest && !(Has(x, split, *dx) && Has(halo, rest, *dx))))
    return Mismatch();
  float *out = Output(dx), *out_halo = Output(dhalo);
  Workers workers(pool, threads, dy.element_count() * call.taps * kMoveCost);
  const RowRanges ranges(workers, call.table, Axis(table, 0), call.taps, split + rest);
  workers.For(split + rest, 4, [&](Range inputs, int64_t) {
    ForEachPiece(inputs, split, call.width, out, out_halo, [&](Range some, float* to) {
      product->pool_gradient(call, ranges.To(some), dy.typed_data(), to);
    });
  });
  return ffi::Error::Success();
}

ffi::Error Transposed(ffi::ThreadPool pool, int32_t threads, int32_t build, int64_t rows,
                      AnyFloats x, ffi::Result<AnyFloats> y) {
  const int64_t size = x.element_count(), columns = rows > 0 ? size / rows : 0;
  const Product* product = ProductAt(build);
  if (!product || rows * columns != size || y->element_count() != x.element_count())
    return Mismatch();
  float* out = Output(y);
  // Blocks are taken along the longer axis, so both sides are swept once.
  constexpr int64_t kLong = 256, kShort = 64;
  const bool tall = rows > columns;
  const int64_t height = tall ? kLong : kShort, width = tall ? kShort : kLong;
  const int64_t down = (rows + height - 1) / height, across = (columns + width - 1) / width;
  Workers(pool, threads, x.element_count() * kMoveCost)
      .For(down * across, 64, [&](Range blocks, int64_t) {
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          const int64_t i = height * (tall ? block / across : block % down);
          const int64_t j = width * (tall ? block % across : block / down);
          product->transpose(x.typed_data() + i * columns + j, columns, out + j * rows + i, rows,
                             std::min(height, rows - i), std::min(width, columns - j));
        }
      });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_pool, PoolForward, Bind(PoolForward, "largest"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_pool_gradient, PoolGradient, Bind(PoolGradient, "largest"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_transpose, Transposed, Bind(Transposed, "rows"));

#pragma GCC visibility pop

}  // namespace partition
