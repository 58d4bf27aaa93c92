// One matrix for all sites, as a plain matrix product whose rows are sites and examples.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "tiles.h"
#include "transpose.h"

namespace partition {
namespace {

constexpr int64_t kKernelFloats = 1 << 15;  // that one pass reads, so that they stay in the cache
constexpr int64_t kChannelsAtOnce = 12;

// From `sites` matrices [rows, columns] to their transposes.
INLINE void TransposeEach(const float* from, float* to, int64_t sites, int64_t rows,
                          int64_t columns) {
  for (int64_t s = 0; s < sites; ++s, from += rows * columns, to += rows * columns) {
    Transpose(from, columns, to, rows, rows, columns);
  }
}

// Some sites as [site, example, value], which for one example they are already.
INLINE const float* ByExample(const float* x, Range sites, int64_t values, int64_t batch,
                              float* scratch) {
  x += sites.begin * values * batch;
  if (batch == 1 || values == 1) return x;
  TransposeEach(x, scratch, sites.end - sites.begin, values, batch);
  return scratch;
}

void LinearForward(const Shape& shape, const float* x, const float* w, const float* bias,
                   bool rectify, float* y, Range sites, float* scratch) {
  const int64_t channels = shape.channels, features = shape.features, batch = shape.batch;
  const int64_t step = LinearSites(batch), chunk = Max(16, kKernelFloats / features);
  for (int64_t first = sites.begin; first < sites.end; first += step) {
    const Range some{first, Min(first + step, sites.end)};
    const int64_t rows = (some.end - first) * batch;
    const float* a = ByExample(x, some, channels, batch, scratch + (batch > 1) * rows * features);
    float *out = y + first * features * batch, *c = batch == 1 ? out : scratch;
    for (int64_t k = 0; k < channels; k += chunk) {
      const Span span{a + k, w + k * features, Min(chunk, channels - k)};
      const Operands op{&span, 1, channels, features, c};
      k ? Multiply<kRowMajor, true>(op, rows) : Multiply<kRowMajor, false>(op, rows);
    }
    if (bias) {
      ForEachTile<1>(features, [&](auto, auto lanes, int64_t column) {
        constexpr int W = decltype(lanes)::value;
        const Vector<W> own = Load<W>(bias + column), zero = {};
        for (float* at = c + column; at < c + rows * features + column; at += features) {
          const Vector<W> sum = Load<W>(at) + own;
          Store<W>(at, rectify ? (sum < 0 ? zero : sum) : sum);
        }
      });
    }
    if (batch > 1) TransposeEach(c, out, some.end - first, batch, features);
  }
}

void LinearGradient(const Shape& shape, const float* x, const float* dy, float* dw, float* dbias,
                    Range sites, float* scratch) {
  const int64_t channels = shape.channels, features = shape.features, batch = shape.batch;
  const int64_t step = LinearSites(batch);
  for (int64_t first = sites.begin; first < sites.end; first += step) {
    const Range some{first, Min(first + step, sites.end)};
    const int64_t rows = (some.end - first) * batch;
    const Span span{ByExample(x, some, channels, batch, scratch + (batch > 1) * rows * features),
                    ByExample(dy, some, features, batch, scratch), rows};
    // A few channels at a time, between which the next sites' cotangent is asked for.
    const int64_t next = Min(step, sites.end - some.end) * batch * features;
    for (int64_t m = 0, asked = 0; m < channels; m += kChannelsAtOnce) {
      const int64_t count = Min(kChannelsAtOnce, channels - m);
      for (; asked < next * (m + count) / channels; asked += 16) {
        __builtin_prefetch(dy + some.end * batch * features + asked, 0, 2);
      }
      const Span few{span.a + m, span.b, rows};
      Multiply<kDepthMajor, true>({&few, 1, channels, features, dw + m * features}, count);
    }
    ForEachTile<4>(features, [&](auto vectors, auto lanes, int64_t column) {
      constexpr int V = decltype(vectors)::value, W = decltype(lanes)::value;
      Vector<W> sums[V] = {};
      for (int64_t r = 0; r < rows; ++r) {
        UNROLL for (int j = 0; j < V; ++j) sums[j] += Load<W>(span.b + r * features + column + j * W);
      }
      UNROLL for (int j = 0; j < V; ++j) {
        Store<W>(dbias + column + j * W, Load<W>(dbias + column + j * W) + sums[j]);
      }
    });
  }
}

}  // namespace
}  // namespace partition
