// The local product as small matrix products, one for each run of consecutive input sites.
// Compiled once for each instruction set, under the name PRODUCT.
#include "product.h"

#include "direct.h"
#include "graph.h"
#include "groups.h"
#include "linear.h"
#include "narrow.h"
#include "pool.h"
#include "row_norm.h"
#include "runs.h"
#include "scalars.h"
#include "shared.h"
#include "thin.h"
#include "tiles.h"
#include "transpose.h"

namespace partition {
namespace {

constexpr int kMostSpans = 32;

INLINE bool HasScalars(const Shape& shape) { return shape.channels == 1 && shape.features == 1; }

// A graph's are all held.
INLINE Scattered InputsOf(const Shape& shape, const Table& table, const Inputs& x) {
  return {x, shape.batch, table.entries, table.starts[shape.sites]};
}

// A NaN stays.
INLINE void Rectify(float* values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] = values[i] < 0 ? 0 : values[i];
}

// One site's cotangent as the right factor, [depth, columns], of a gradient's products.
class Cotangent {
 public:
  // `dy` is [features, batch]. The gradient sums over one of its axes and keeps the other.
  Cotangent(const Shape& shape, const float* dy, bool sum_features, float* scratch)
      : depth_(sum_features ? shape.features : shape.batch),
        columns_(sum_features ? shape.batch : shape.features),
        grouping_(GroupingFor(columns_, depth_)),
        values_(dy) {
    if (sum_features == bool(grouping_)) {
      Transpose(dy, shape.batch, scratch, shape.features, shape.features, shape.batch);
      values_ = scratch;
      scratch += depth_ * columns_;
    }
    if (grouping_) {
      grouping_->pack(values_, columns_, depth_, scratch);
      values_ = scratch;
    }
  }

  // c[rows, columns] (+)= a[rows, depth] times this.
  template <bool Add>
  INLINE void Times(const float* a, int64_t rows, float* c) const {
    const Span span{a, values_, depth_};
    const Operands op{&span, 1, depth_, columns_, c};
    grouping_ ? grouping_->multiply[Add](op, rows, 0) : Multiply<kRowMajor, Add>(op, rows);
  }

 private:
  int64_t depth_, columns_;
  const Grouping* grouping_;
  const float* values_;
};

template <typename Stored>
void Forward(const Shape& shape, const Table& table, const Inputs& x, const void* kernel,
             Bias bias, bool rectify, float* y, Range sites, float* scratch) {
  const Stored* w = static_cast<const Stored*>(kernel);
  const int64_t channels = shape.channels;
  const int64_t features = shape.features, batch = shape.batch;
  if (table.starts && HasScalars(shape)) {
    const Scattered inputs = InputsOf(shape, table, x);
    for (int64_t s = sites.begin; s < sites.end; ++s) {
      auto weight = [w](int64_t k) { return Widen<1>(w + k); };
      WeightedSum(inputs, {table.starts[s], table.starts[s + 1]}, weight,
                  bias.values[s * bias.stride], y + s * batch);
      if (rectify) Rectify(y + s * batch, batch);
    }
    return;
  }
  if constexpr (sizeof(Stored) < sizeof(float)) {
    for (int64_t s = sites.begin; batch == 1 && s < sites.end; ++s) {
      const Row own = RowOf(shape, table, s);
      auto runs = [&](auto add) __attribute__((always_inline)) {
        ForEachRun(own, x.held, x.split,
                   [&](int64_t tap, int64_t input, int64_t n) __attribute__((always_inline)) {
                     add(w + own.weights + tap * channels * features, SiteOf(x, input, channels),
                         n * channels);
                   });
      };
      Stream<Stored>(runs, features, bias.values + s * bias.stride, y + s * features);
      if (rectify) Rectify(y + s * features, features);
    }
    if (batch == 1) return;
  }
  // The batch is the vector axis, unless it is too short: then the features are.
  const bool flip = batch < LANES && features > batch;
  const int64_t rows = flip ? batch : features, columns = flip ? features : batch;
  const int64_t chunk = ChunkRows(shape);
  Span spans[kMostSpans];
  for (int64_t s = sites.begin; s < sites.end; ++s) {
    float* out = y + s * features * batch;
    Operands op{spans, 0, rows, columns, flip ? scratch : out};
    for (int64_t m = 0; m < rows; ++m) {
      float* row = op.c + m * columns;
      const float* start = bias.values + s * bias.stride;
      if (flip) {
        for (int64_t n = 0; n < columns; ++n) row[n] = start[n];
      } else {
        const float value = start[m];
        for (int64_t n = 0; n < columns; ++n) row[n] = value;
      }
    }
    int64_t pending = 0;
    float* room = scratch + features * batch;
    auto flush = [&] {
      Multiply<kDepthMajor, true>(op, rows);
      op.count = pending = 0, room = scratch + features * batch;
    };
    const Row own = RowOf(shape, table, s);
    ForEachRun(own, x.held, x.split, [&](int64_t tap, int64_t input, int64_t n) {
      const Stored* weights = w + own.weights + tap * channels * features;
      const float* values = SiteOf(x, input, channels * batch);
      for (int64_t left = n * channels; left > 0;) {
        const int64_t depth = Min(left, chunk - pending);
        const float* wide = AsFloats(weights, depth * features, room);
        spans[op.count++] = flip ? Span{values, wide, depth} : Span{wide, values, depth};
        weights += depth * features, values += depth * batch;
        left -= depth, pending += depth;
        if (pending == chunk || op.count == kMostSpans) flush();
      }
    });
    if (pending) flush();
    if (flip) Transpose(scratch, features, out, batch, batch, features);
    if (rectify) Rectify(out, features * batch);
  }
}

// With few features, one site's sum is too short to repay loading and storing dx. Wide windows
// overlap, so neighbouring sites add up in registers. Their groups do not depend on the range.
void ThinInputGradient(const Shape& shape, const Table& table, const ReadRanges& read,
                       const float* w, const float* dy, float* dx) {
  const Range inputs = read.inputs;
  const int64_t channels = shape.channels, site_floats = channels * shape.batch;
  int64_t zeroed = 0;
  for (int64_t s = read.sites.begin & -kNeighbours; s < read.sites.end; s += kNeighbours) {
    const Range sites{s, Min(s + kNeighbours, shape.sites)};
    ForEachStretch(shape, table, sites, w, dy, [&](Range stretch, Span* spans, int count) {
      const int64_t first = Max(stretch.begin, inputs.begin), end = Min(stretch.end, inputs.end);
      if (first >= end) return;
      const int64_t skipped = (first - stretch.begin) * channels * shape.features;
      for (int i = 0; i < count; ++i) spans[i].a += skipped;
      Zero(dx + zeroed * site_floats, dx + (end - inputs.begin) * site_floats);
      zeroed = Max(zeroed, end - inputs.begin);
      float* to = dx + (first - inputs.begin) * site_floats;
      Multiply<kRowMajorSpans, true>({spans, count, shape.features, shape.batch, to},
                                     (end - first) * channels);
    });
  }
  Zero(dx + zeroed * site_floats, dx + (inputs.end - inputs.begin) * site_floats);
}

void InputGradient(const Shape& shape, const Table& table, const ReadRanges& read, const float* w,
                   const float* dy, float* dx, float* scratch) {
  if (shape.features <= kThin && shape.batch % (2 * LANES) == 0 && table.taps >= 49) {
    return HeldInputGradient(shape, table, read, w, dy, dx);
  }
  if (shape.features <= 16 && shape.batch >= 2 * LANES && table.taps >= 49) {
    return ThinInputGradient(shape, table, read, w, dy, dx);
  }
  const Range inputs = read.inputs;
  const int64_t channels = shape.channels;
  const int64_t site_floats = channels * shape.batch;
  // dx is zeroed just ahead of its first use, so that it passes through the cache only once.
  int64_t zeroed = 0;
  for (int64_t s = read.sites.begin; s < read.sites.end; ++s) {
    if (read.of[s].end <= inputs.begin || read.of[s].begin >= inputs.end) continue;
    const Cotangent cotangent(shape, dy + s * shape.features * shape.batch, true, scratch);
    const Row own = RowOf(shape, table, s);
    ForEachRun(own, inputs, inputs.end, [&](int64_t tap, int64_t site, int64_t n) {
      const int64_t input = site - inputs.begin;
      const float* weights = w + own.weights + tap * channels * shape.features;
      if (input >= zeroed) {  // no earlier run has come so far
        Zero(dx + zeroed * site_floats, dx + input * site_floats);
        cotangent.Times<false>(weights, n * channels, dx + input * site_floats);
      } else {
        Zero(dx + zeroed * site_floats, dx + (input + n) * site_floats);
        cotangent.Times<true>(weights, n * channels, dx + input * site_floats);
      }
      zeroed = Max(zeroed, input + n);
    });
  }
  Zero(dx + zeroed * site_floats, dx + (inputs.end - inputs.begin) * site_floats);
}

// Each input site sums over its readers in registers, and is written once.
void RaggedInputGradient(const Shape& shape, const Readers& readers, const float* w,
                         const float* dy, float* dx, Range inputs) {
  const int64_t channels = shape.channels, features = shape.features, batch = shape.batch;
  const int64_t matrix = channels * features;
  const Scattered weights{{{0, readers.count}, readers.count, w, nullptr},
                          matrix,
                          readers.connections,
                          readers.starts[shape.inputs]};
  const Scattered outputs{{{0, shape.sites}, shape.sites, dy, nullptr},
                          features * batch,
                          readers.targets,
                          weights.count};
  if (HasScalars(shape)) {
    auto weight = [&](int64_t k) {
      const float* found = weights.Row(k);
      return found ? *found : 0.0f;
    };
    for (int64_t i = inputs.begin; i < inputs.end; ++i) {
      WeightedSum(outputs, {readers.starts[i], readers.starts[i + 1]}, weight, 0,
                  dx + (i - inputs.begin) * batch);
    }
    return;
  }
  Span spans[kMostSpans];
  for (int64_t i = inputs.begin; i < inputs.end; ++i) {
    Operands op{spans, 0, features, batch, dx + (i - inputs.begin) * channels * batch};
    int64_t k = readers.starts[i];
    auto gather = [&] {
      for (op.count = 0; k < readers.starts[i + 1] && op.count < kMostSpans; ++k) {
        weights.Prefetch<64>(k, 0);
        const Span span{weights.Row(k), outputs.Row(k), features};
        if (span.a && span.b) spans[op.count++] = span;
      }
      return op.count;
    };
    gather();
    Multiply<kRowMajorSpans, false>(op, channels);
    while (gather()) Multiply<kRowMajorSpans, true>(op, channels);
  }
}

void WeightGradient(const Shape& shape, const Table& table, const Inputs& x, const float* dy,
                    float* dw, float* dbias, Range sites, float* scratch) {
  const int64_t channels = shape.channels;
  const int64_t features = shape.features, batch = shape.batch;
  const int64_t tap_floats = channels * features, site_floats = channels * batch;
  for (int64_t s = sites.begin; s < sites.end; ++s) {
    const float* own = dy + s * features * batch;
    for (int64_t f = 0; !table.shared && f < features; ++f) {
      dbias[s * features + f] = Total(own + f * batch, batch);
    }
    if (table.starts && HasScalars(shape)) {
      DotEach(InputsOf(shape, table, x), {table.starts[s], table.starts[s + 1]}, own, dw);
      continue;
    }
    const Cotangent cotangent(shape, own, false, scratch);
    const Row row = RowOf(shape, table, s);
    float* out = dw + row.weights;
    if (table.shared) {
      ForEachRun(row, x.held, x.split, [&](int64_t tap, int64_t input, int64_t n) {
        cotangent.Times<true>(SiteOf(x, input, site_floats), n * channels, out + tap * tap_floats);
      });
      continue;
    }
    int64_t written = 0;  // taps that read nothing have no gradient
    ForEachRun(row, x.held, x.split, [&](int64_t tap, int64_t input, int64_t n) {
      Zero(out + written * tap_floats, out + tap * tap_floats);
      written = tap + n;
      cotangent.Times<false>(SiteOf(x, input, site_floats), n * channels, out + tap * tap_floats);
    });
    Zero(out + written * tap_floats, out + row.count * tap_floats);
  }
}

float Spin(int64_t multiply_adds) {
  constexpr int kChains = 12;  // enough to hide the latency of two units
  Vector<LANES> sums[kChains];
  UNROLL for (int i = 0; i < kChains; ++i) sums[i] = Vector<LANES>{} + float(multiply_adds % 7 + i);
  for (int64_t left = multiply_adds / (kChains * LANES); left > 0; --left) {
    UNROLL for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * 0.999f + 0.5f;
  }
  UNROLL for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  return Sum<LANES>(sums[0]);
}

}  // namespace

extern const Product PRODUCT = {
    {Forward<float>, Forward<uint16_t>, Forward<int8_t>},
    InputGradient, RaggedInputGradient, WeightGradient,
    DirectForward, DirectInputGradient, DirectWeightGradient,
    SharedPack, SharedProduct, SharedGradient,
    PoolForward, PoolGradient, Transpose<>,
    GraphSums, GraphDots, GraphGather, GraphLargest, GraphSoftmax,
    LinearForward, LinearGradient, RowNormForward, RowNormGradient,
    Spin, LANES};

}  // namespace partition
