// The calls of the local product and its gradients.
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "handlers.h"
#include "parallel.h"
#include "product.h"
#include "row_ranges.h"
#include "strips.h"

namespace partition {
namespace {

template <typename Buffer>
Shape ShapeOf(const Buffer& x, const Floats<3>& halo, const Floats<3>& y,
              bool batch_first = false) {
  auto axis = [&](int i) { return Axis(x, (i + batch_first) % 3); };
  if (x.dimensions().size() != 3 || !Is(halo, {batch_first ? 0 : Axis(halo, 0), axis(1), axis(2)}))
    return {0, 0, 0, 0, -1};  // a batch that y cannot have
  return {Axis(y, 0), axis(0) + Axis(halo, 0), axis(1), Axis(y, 1), axis(2)};
}

double Work(const Shape& shape, int64_t connections) {
  return (shape.batch + kMoveCost) * connections * shape.channels * shape.features;
}

// What the three products share: x and dx, w and dw, and y and dy have one shape each.
class Call {
 public:
  template <typename Weights>
  Call(ffi::ThreadPool& pool, int32_t threads, int32_t build, bool batch_first,
       const Entries& entries, const Indices<1>& starts, const ffi::AnyBuffer& x,
       const Floats<3>& halo, const Weights& w, const Floats<3>& y)
      : shape(ShapeOf(x, halo, y, batch_first)),
        split(shape.inputs - Axis(halo, 0)),
        table(TableOf(entries, starts, w)),
        product(ProductAt(build)),
        valid(product && Axis(y, 2) == shape.batch && Fits(entries, starts, w) &&
              (batch_first ? !table.starts && Strip::Reads(x.element_type())
                           : x.element_type() == ffi::F32)),
        workers(pool, threads, Work(shape, entries.element_count())),
        x_(x),
        halo_(halo.typed_data()),
        batch_first_(batch_first),
        stride_(valid ? (ScratchFloats(shape) + 47) & -16 : 0),  // no cache line is shared
        scratch_(valid ? workers.count() * stride_ : 0) {}

  float* Scratch(int64_t worker) { return Aligned(scratch_.data()) + worker * stride_; }

  // Calls visit(inputs, some) for ranges that tile `sites`.
  template <typename Visit>
  void Read(Range sites, Visit visit) const {
    if (batch_first_) return Strip(shape, *product).Read(x_, table, sites, visit);
    visit(Inputs{{0, shape.inputs}, split, x_.typed_data<float>(), halo_}, sites);
  }

  // Whether turning a batch-first input would take longer than the arithmetic.
  bool IsDirect() const {
    const int64_t depth = table.taps * shape.channels;
    return batch_first_ && !table.shared && shape.features <= kThin && shape.features &&
           depth >= product->lanes && depth <= kDirectDepth;
  }

  Direct AsGiven() const {
    const auto type = x_.element_type();
    const auto bytes = type == ffi::U8 ? Direct::kUnsigned : Direct::kSigned;
    return {x_.untyped_data(), type == ffi::F32 ? Direct::kFloat : bytes};
  }

  // Whether sites fill the registers better than examples do, for a result that is that wide.
  bool BySites(int64_t columns) const {
    return table.shared && table.taps && !batch_first_ && shape.batch < 2 * product->lanes &&
           columns > shape.batch;
  }

  Shared Forwards() const {
    const Inputs x{{0, shape.inputs}, split, x_.typed_data<float>(), halo_};
    return {table.entries, x, table.taps, shape.channels, shape.features, shape.batch, nullptr};
  }

  // Calls body(op, packed, some) for ranges that tile the `sites` of a shared product's result.
  template <typename Body>
  void ForSites(Shared op, const float* w, bool transposed, int64_t sites, Body body) {
    const std::vector<float> zeros(op.depth * op.batch + kWidestPanel);
    const std::unique_ptr<float[]> room(
        new float[op.taps * op.depth * (op.columns + kWidestPanel) + kLine]);
    op.zeros = zeros.data();
    product->shared_pack(op, w, transposed, Aligned(room.get()));
    const int64_t step = kSharedRows / op.batch;
    workers.For((sites + step - 1) / step, 64, [&](Range some, int64_t) {
      body(op, Aligned(room.get()), Range{some.begin * step, std::min(some.end * step, sites)});
    });
  }

  // For each input and tap, the site that reads it there. It is empty if several do, or if the
  // stride is over two on two axes, since most of it would then be unused.
  std::vector<int32_t> Inverse() const {
    if (shape.inputs > 5 * shape.sites) return {};
    std::vector<int32_t> readers(shape.inputs * table.taps, -1);
    for (int64_t s = 0; s < shape.sites; ++s) {
      for (int64_t t = 0; t < table.taps; ++t) {
        const uint32_t input = table.entries[s * table.taps + t];
        if (input < shape.inputs && std::exchange(readers[input * table.taps + t], s) >= 0) return {};
      }
    }
    return readers;
  }

  const Shape shape;
  const int64_t split;
  const Table table;
  const Product* const product;
  const bool valid;
  Workers workers;

 private:
  template <typename Weights>
  static Table TableOf(const Entries& entries, const Indices<1>& starts, const Weights& w) {
    if (entries.dimensions().size() != 2) {
      return {entries.typed_data(), starts.typed_data(), 0, false};
    }
    return {entries.typed_data(), nullptr, Axis(entries, 1), w.dimensions().size() == 3};
  }

  template <typename Weights>
  bool Fits(const Entries& entries, const Indices<1>& starts, const Weights& w) const {
    const int64_t count = entries.element_count(), c = shape.channels, f = shape.features;
    if (Is(entries, {count})) return Divides(starts, shape.sites, count) && Is(w, {count, c, f});
    return Is(entries, {shape.sites, table.taps}) &&
           (Is(w, {table.taps, c, f}) || Is(w, {shape.sites, table.taps, c, f}));
  }

  const ffi::AnyBuffer x_;
  const float* const halo_;
  const bool batch_first_;
  const int64_t stride_;
  std::vector<float> scratch_;
};

ffi::Error Forward(ffi::ThreadPool pool, int32_t threads, int32_t build, bool batch_first,
                   Entries entries, Indices<1> starts, bool rectify, ffi::AnyBuffer x,
                   Floats<3> halo, ffi::AnyBuffer w, Floats<2> bias, Result<3> y) {
  Call call(pool, threads, build, batch_first, entries, starts, x, halo, w, *y);
  constexpr ffi::DataType kStored[] = {ffi::F32, ffi::BF16, ffi::S8};
  const auto stored = std::find(kStored, kStored + 3, w.element_type()) - kStored;
  const bool one = Is(bias, {1, call.shape.features});  // for all sites
  if (!call.valid || stored == 3 || !(one || Is(bias, {call.shape.sites, call.shape.features})))
    return Mismatch();
  const Bias added{bias.typed_data(), one ? 0 : call.shape.features};
  if (call.shape.batch == 0) return ffi::Error::Success();
  float* out = Output(y);
  if (stored == 0 && call.BySites(call.shape.features)) {
    call.ForSites(call.Forwards(), w.typed_data<float>(), false, call.shape.sites,
                  [&](const Shared& op, const float* packed, Range sites) {
                    call.product->shared_product(op, packed, added, rectify,
                                                 out + sites.begin * op.columns * op.batch, sites);
                  });
    return ffi::Error::Success();
  }
  call.workers.For(call.shape.sites, 64, [&](Range sites, int64_t worker) {
    if (stored == 0 && call.IsDirect()) {
      return call.product->direct_forward(call.shape, call.table, call.AsGiven(),
                                          w.typed_data<float>(), added, rectify, out, sites);
    }
    call.Read(sites, [&](const Inputs& inputs, Range some) {
      call.product->forward[stored](call.shape, call.table, inputs, w.untyped_data(), added,
                                    rectify, out, some, call.Scratch(worker));
    });
  });
  return ffi::Error::Success();
}

// Each task owns a range of dx, so there are no atomics, and the order of every sum is fixed.
ffi::Error InputGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, bool batch_first,
                         Entries entries, Indices<1> starts, AnyFloats w, Floats<3> dy,
                         ffi::Result<ffi::AnyBuffer> dx, Result<3> dhalo) {
  Call call(pool, threads, build, batch_first, entries, starts, *dx, *dhalo, w, dy);
  if (!call.valid || call.table.starts || dx->element_type() != ffi::F32) return Mismatch();
  const Shape& shape = call.shape;
  if (shape.batch == 0) return ffi::Error::Success();
  float *out = Output(dx), *halo = Output(dhalo);
  const auto readers = call.BySites(shape.channels) ? call.Inverse() : std::vector<int32_t>();
  if (!readers.empty()) {  // it is then a product too, of dy
    const Inputs cotangent{{0, shape.sites}, shape.sites, dy.typed_data(), nullptr};
    const Shared backwards{readers.data(), cotangent,   call.table.taps, shape.features,
                           shape.channels, shape.batch, nullptr};
    call.ForSites(backwards, w.typed_data(), true, shape.inputs,
                  [&](const Shared& op, const float* packed, Range inputs) {
                    ForEachPiece(inputs, call.split, op.columns * op.batch, out, halo,
                                 [&](Range some, float* to) {
                                   call.product->shared_product(op, packed, {}, false, to, some);
                                 });
                  });
    return ffi::Error::Success();
  }
  const RowRanges ranges(call.workers, call.table.entries, shape.sites, call.table.taps,
                        shape.inputs);
  call.workers.For(shape.inputs, 32, [&](Range inputs, int64_t worker) {
    auto fill = [&](Range some, float* to) {
      call.product->input_gradient(shape, call.table, ranges.To(some), w.typed_data(),
                                   dy.typed_data(), to, call.Scratch(worker));
    };
    if (call.IsDirect()) {
      return call.product->direct_input_gradient(shape, call.table, ranges.To(inputs),
                                                 w.typed_data(), dy.typed_data(), out);
    }
    if (batch_first) return Strip(shape, *call.product).Write(out, inputs, fill);
    ForEachPiece(inputs, call.split, shape.channels * shape.batch, out, halo, fill);
  });
  return ffi::Error::Success();
}

ffi::Error RaggedInputGradient(ffi::ThreadPool pool, int32_t threads, int32_t build,
                               Indices<1> starts, Indices<1> connections, Indices<1> targets,
                               Floats<3> w, Floats<3> dy, Result<3> dx, Result<3> dhalo) {
  const Shape shape = ShapeOf(*dx, *dhalo, dy);
  const Readers readers{starts.typed_data(), connections.typed_data(), targets.typed_data(),
                        Axis(connections, 0)};
  const Product* product = ProductAt(build);
  if (!product || !Divides(starts, shape.inputs, readers.count) || !Is(targets, {readers.count}) ||
      !Is(w, {readers.count, shape.channels, shape.features}) || Axis(dy, 2) != shape.batch)
    return Mismatch();
  float *out = Output(dx), *halo = Output(dhalo);
  Workers(pool, threads, Work(shape, readers.count) + dx->element_count())
      .For(shape.inputs, 64, [&](Range inputs, int64_t) {
        ForEachPiece(inputs, Axis(*dx, 0), shape.channels * shape.batch, out, halo,
                     [&](Range some, float* to) {
                       product->ragged_input_gradient(shape, readers, w.typed_data(),
                                                      dy.typed_data(), to, some);
                     });
      });
  return ffi::Error::Success();
}

ffi::Error WeightGradient(ffi::ThreadPool pool, int32_t threads, int32_t build, bool batch_first,
                          Entries entries, Indices<1> starts, ffi::AnyBuffer x, Floats<3> halo,
                          Floats<3> dy, ffi::Result<AnyFloats> dw, Result<2> dbias) {
  Call call(pool, threads, build, batch_first, entries, starts, x, halo, *dw, dy);
  const Shape& shape = call.shape;
  if (!call.valid || !Is(*dbias, {call.table.shared ? 0 : shape.sites, shape.features})) return Mismatch();
  float* out = Output(dw);
  const int64_t size = dw->element_count();
  auto compute = [&](float* to, Range sites, int64_t worker, int64_t = 0) {
    if (call.IsDirect()) {
      return call.product->direct_weight_gradient(shape, call.table, call.AsGiven(),
                                                  dy.typed_data(), to, dbias->typed_data(), sites);
    }
    call.Read(sites, [&](const Inputs& inputs, Range some) {
      call.product->weight_gradient(shape, call.table, inputs, dy.typed_data(), to,
                                    dbias->typed_data(), some, call.Scratch(worker));
    });
  };
  if (!call.table.shared) {
    call.workers.For(shape.sites, 64,
                     [&](Range sites, int64_t worker) { compute(out, sites, worker); });
    if (const int32_t* rows = call.table.starts) {  // the padding past the last row
      std::fill(out + rows[shape.sites] * shape.channels * shape.features, out + size, 0.0f);
    }
    return ffi::Error::Success();
  }
  if (!call.BySites(shape.features) || shape.batch == 0) {
    std::copy_n(SumInParts(call.workers, shape.sites, size, 16, compute).data(), size, out);
    return ffi::Error::Success();
  }
  // Threads divide the taps too, if there are few parts.
  const int64_t taps = call.table.taps, least = 2048 / shape.batch;
  const int64_t slices = shape.sites < 4 * least * call.workers.count() ? taps : 1;
  auto add = [&](float* to, Range sites, int64_t, int64_t slice) {
    const Range some{taps * slice / slices, taps * (slice + 1) / slices};
    call.product->shared_gradient(call.Forwards(), dy.typed_data(), to, sites, some);
  };
  std::copy_n(SumInParts(call.workers, shape.sites, size, least, add, slices).data(), size, out);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_forward, Forward, Bind(Forward, "batch_first", "rectify"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_input_gradient, InputGradient,
                              Bind(InputGradient, "batch_first"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_ragged_input_gradient, RaggedInputGradient,
                              Bind(RaggedInputGradient));
XLA_FFI_DEFINE_HANDLER_SYMBOL(partition_weight_gradient, WeightGradient,
                              Bind(WeightGradient, "batch_first"));

#pragma GCC visibility pop

}  // namespace partition
