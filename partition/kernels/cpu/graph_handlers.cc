// The calls for layers on a graph's connections, and for those that treat each row alike.
#include <vector>

#include "handlers.h"
#include "parallel.h"
#include "product.h"

namespace partition {
namespace {

constexpr double kConnectionCost = 16;  // in multiply-adds, beside those of its row

int64_t Width(const Floats<3>& x) { return Axis(x, 1) * Axis(x, 2); }

// An empty table stands for each connection's own number.
const int32_t* OrNull(const Indices<1>& table) {
  return table.element_count() ? table.typed_data() : nullptr;
}

// Without weights, until the caller gives it some.
Passing PassingOf(const int32_t* starts, const Indices<1>& read, const Floats<3>& x,
                  const Floats<3>& halo) {
  static const float kOne = 1;
  const Inputs inputs{
      {0, Axis(x, 0) + Axis(halo, 0)}, Axis(x, 0), x.typed_data(), halo.typed_data()};
  const int64_t count = OrNull(read) ? Axis(read, 0) : Axis(x, 0);
  return {starts, OrNull(read), nullptr, count, inputs, Width(x), &kOne, 1, 1, 0};
}

// Whether `w` is [connections, heads, batch or 1].
bool Weigh(Passing& call, const Floats<3>& w, const Floats<3>& x) {
  call.w = w.typed_data(), call.heads = Axis(w, 1), call.examples = Axis(w, 2);
  call.weights = Width(w);
  return Axis(w, 0) == call.count && call.heads > 0 && Axis(x, 1) % call.heads == 0 &&
         (call.examples == 1 || call.examples == Axis(x, 2));
}

Workers WorkersFor(ffi::ThreadPool& pool, int32_t threads, int64_t connections, int64_t width) {
  return Workers(pool, threads, connections * (kConnectionCost + kMoveCost * width));
}

ffi::Error Sums(ffi::ThreadPool pool, int32_t threads, int32_t build, Indices<1> starts,
                Indices<1> read, Indices<1> weight_of, Floats<3> x, Floats<3> halo, Floats<3> w,
                Result<3> y, Result<3> y_halo) {
  Passing call = PassingOf(starts.typed_data(), read, x, halo);
  call.weight_of = OrNull(weight_of);
  const Product* product = ProductAt(build);
  const int64_t split = Axis(*y, 0), rows = split + Axis(*y_halo, 0);
  if (!product || !Divides(starts, rows, call.count) || !Has(halo, Axis(halo, 0), x) ||
      !Has(*y, split, x) || !Has(*y_halo, rows - split, x) ||
      (Axis(w, 0) && !Weigh(call, w, x)) || (call.weight_of && !Is(weight_of, {call.count})))
    return Mismatch();
  if (call.width == 0) return ffi::Error::Success();
  float *out = Output(y), *out_halo = Output(y_halo);
  WorkersFor(pool, threads, call.count, call.width).For(rows, 64, [&](Range range, int64_t) {
    ForEachPiece(range, split, call.width, out, out_halo,
                 [&](Range some, float* to) { product->graph_sums(call, some, to); });
  });
  return ffi::Error::Success();
}

ffi::Error Dots(ffi::ThreadPool pool, int32_t threads, int32_t build, Indices<1> starts,
                Indices<1> read, Floats<3> x, Floats<3> halo, Floats<3> dy, Result<3> dw) {
  Passing call = PassingOf(starts.typed_data(), read, x, halo);
  const Product* product = ProductAt(build);
  const int64_t rows = Axis(dy, 0);
  if (!product || !Divides(starts, rows, call.count) || !Has(halo, Axis(halo, 0), x) ||
      !Has(dy, rows, x) || !Weigh(call, *dw, x))
    return Mismatch();
  float* out = Output(dw);
  std::fill(out + (call.width ? call.starts[rows] : 0) * call.weights, out + dw->element_count(), 0);
  if (call.width == 0) return ffi::Error::Success();
  WorkersFor(pool, threads, call.count, call.width).For(rows, 64, [&](Range some, int64_t) {
    product->graph_dots(call, some, dy.typed_data(), out);
  });
  return ffi::Error::Success();
}

ffi::Error Gather(ffi::ThreadPool pool, int32_t threads, int32_t build, Indices<1> read,
                  Floats<3> x, Floats<3> halo, Result<3> y) {
  const Passing call = PassingOf(nullptr, read, x, halo);
  const Product* product = ProductAt(build);
  if (!product || !Has(halo, Axis(halo, 0), x) || !Has(*y, call.count, x)) return Mismatch();
  float* out = Output(y);
  WorkersFor(pool, threads, call.count, call.width).For(call.count, 64, [&](Range some, int64_t) {
    product->graph_gather(call, some, out);
  });
  return ffi::Error::Success();
}

ffi::Error Reduce(ffi::ThreadPool pool, int32_t threads, int32_t build, bool softmax,
                  Indices<1> starts, Floats<3> e, Result<3> y) {
  const Product* product = ProductAt(build);
  const int64_t rows = Axis(starts, 0) - 1, count = Axis(e, 0), width = Width(e);
  if (!product || rows < 0 || !Divides(starts, rows, count) || !Has(*y, softmax ? count : rows, e))
    return Mismatch();
  if (width == 0) return ffi::Error::Success();
  float* out = Output(y);
  if (softmax) std::fill(out + starts.typed_data()[rows] * width, out + count * width, 0);
  const auto reduce = softmax ? product->graph_softmax : product->graph_largest;
  WorkersFor(pool, threads, count, width).For(rows, 64, [&](Range some, int64_t) {
    reduce(starts.typed_data(), width, e.typed_data(), some, out);
  });
  return ffi::Error::Success();
}

class LinearCall {
 public:
  LinearCall(ffi::ThreadPool& pool, int32_t threads, int32_t build, const Floats<3>& x,
             const Floats<2>& w, const Floats<3>& y)
      : shape{Axis(x, 0), Axis(x, 0), Axis(x, 1), Axis(y, 1), Axis(x, 2)},
        product(ProductAt(build)),
        valid(product && w.element_count() && Is(w, {shape.channels, shape.features}) &&
              Is(y, {shape.sites, shape.features, shape.batch})),
        workers(pool, threads, x.element_count() * (shape.features + kMoveCost)),
        stride_((shape.batch > 1) * LinearSites(shape.batch) * shape.batch *
                    (shape.channels + shape.features) +
                2 * kLine),
        scratch_(valid ? workers.count() * stride_ : 0) {}

  float* Scratch(int64_t worker) { return Aligned(scratch_.data() + worker * stride_); }

  const Shape shape;
  const Product* const product;
  const bool valid;
  Workers workers;

 private:
  const int64_t stride_;
  std::vector<float> scratch_;
};

// An empty bias is none.
ffi::Error Linear(ffi::ThreadPool pool, int32_t threads, int32_t build, bool rectify, Floats<3> x,
                  Floats<2> w, Floats<1> bias, Result<3> y) {
  LinearCall call(pool, threads, build, x, w, *y);
  const bool biased = rectify || bias.element_count();
  if (!call.valid || (biased && !Is(bias, {call.shape.features}))) return Mismatch();
  if (call.shape.batch == 0) return ffi::Error::Success();
  float* out = Output(y);
  // In whole blocks, so that the thread count changes no tile.
  const int64_t step = LinearSites(call.shape.batch), sites = call.shape.sites;
  call.workers.For((sites + step - 1) / step, 64, [&](Range blocks, int64_t worker) {
    call.product->linear(call.shape, x.typed_data(), w.typed_data(),
                         biased ? bias.typed_data() : nullptr, rectify, out,
                         {blocks.begin * step, std::min(blocks.end * step, sites)},
                         call.Scratch(worker));
  });
  return ffi::Error::Success();
}

ffi::Error LinearGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, Floats<3> x,
                          Floats<3> dy, Result<2> dw, Result<1> dbias) {
  LinearCall call(pool, threads, build, x, *dw, dy);
  const Shape& shape = call.shape;
  if (!call.valid || !Is(*dbias, {shape.features})) return Mismatch();
  const int64_t size = dw->element_count(), sites = shape.batch ? shape.sites : 0;
  const std::vector<float> sums =
      SumInParts(call.workers, sites, size + shape.features, 4 * LinearSites(shape.batch),
                 [&](float* to, Range some, int64_t worker, int64_t) {
                   call.product->linear_gradient(shape, x.typed_data(), dy.typed_data(), to,
                                                 to + size, some, call.Scratch(worker));
                 });
  std::copy_n(sums.data(), size, dw->typed_data());
  std::copy_n(sums.data() + size, shape.features, dbias->typed_data());
  return ffi::Error::Success();
}

ffi::Error Normalise(ffi::ThreadPool pool, int32_t threads, int32_t build, float epsilon, Floats<2> x,
                     Floats<1> scale, Floats<1> bias, Result<2> y) {
  const Product* product = ProductAt(build);
  const int64_t rows = Axis(x, 0), width = Axis(x, 1);
  if (!product || !Is(scale, {width}) || !Is(bias, {width}) || !Is(*y, {rows, width}))
    return Mismatch();
  const RowNorm norm{x.typed_data(), scale.typed_data(), width, epsilon};
  float* out = Output(y);
  WorkersFor(pool, threads, rows, width).For(rows, 64, [&](Range some, int64_t) {
    product->row_norm(norm, bias.typed_data(), out, some);
  });
  return ffi::Error::Success();
}

ffi::Error NormaliseGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, float epsilon,
                             Floats<2> x, Floats<1> scale, Floats<2> dy, Result<2> dx,
                             Result<1> dscale, Result<1> dbias) {
  const Product* product = ProductAt(build);
  const int64_t rows = Axis(x, 0), width = Axis(x, 1);
  if (!product || !Is(scale, {width}) || !Is(dy, {rows, width}) || !Is(*dx, {rows, width}) ||
      !Is(*dscale, {width}) || !Is(*dbias, {width}))
    return Mismatch();
  const RowNorm norm{x.typed_data(), scale.typed_data(), width, epsilon};
  float* out = Output(dx);
  Workers workers = WorkersFor(pool, threads, rows, width);
  const std::vector<float> sums =
      SumInParts(workers, rows, 2 * width, 256, [&](float* to, Range some, int64_t, int64_t) {
        product->row_norm_gradient(norm, dy.typed_data(), out, to, some);
      });
  std::copy_n(sums.data(), width, dscale->typed_data());
  std::copy_n(sums.data() + width, width, dbias->typed_data());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_graph_sums, Sums, Bind(Sums));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_graph_dots, Dots, Bind(Dots));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_graph_gather, Gather, Bind(Gather));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_graph_reduce, Reduce, Bind(Reduce, "softmax"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_linear, Linear, Bind(Linear, "rectify"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_linear_gradient, LinearGradient, Bind(LinearGradient));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_row_norm, Normalise, Bind(Normalise, "epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_row_norm_gradient, NormaliseGradient,
                              Bind(NormaliseGradient, "epsilon"));

#pragma GCC visibility pop

}  // namespace partition
