// A graph's products when a connection has one weight, as in a pathway mask. There is no matrix to
// tile then, and the time goes to fetching scattered rows of `batch` floats.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "tiles.h"

namespace partition {
namespace {

// The rows that connections name, by `index[k]` for k below `count`.
struct Scattered {
  Inputs rows;
  int64_t width;
  const int32_t* index;
  int64_t count;

  INLINE const float* Row(int64_t k) const {
    return static_cast<uint32_t>(index[k]) < rows.held.end ? SiteOf(rows, index[k], width)
                                                           : nullptr;
  }

  // Asks for some floats of a row that will be wanted soon.
  template <int Floats>
  INLINE void Prefetch(int64_t k, int64_t column) const {
    constexpr int64_t kAhead = 8, kLine = 16;
    if (const float* row = Row(Min(k + kAhead, count - 1))) {
      UNROLL for (int j = 0; j < Floats; j += kLine) __builtin_prefetch(row + column + j);
    }
  }
};

// out = start + the sum over k in `span` of weight(k) times row k
template <typename Weight>
INLINE void WeightedSum(const Scattered& from, Range span, Weight weight, float start, float* out) {
  ForEachTile(from.width, [&](auto vectors, auto lanes, int64_t column) {
    constexpr int V = decltype(vectors)::value, W = decltype(lanes)::value;
    Vector<W> sums[V];
    UNROLL for (int j = 0; j < V; ++j) sums[j] = Vector<W>{} + start;
    for (int64_t k = span.begin; k < span.end; ++k) {
      from.Prefetch<V * W>(k, column);
      const float* row = from.Row(k);
      if (!row) continue;
      const float factor = weight(k);
      UNROLL for (int j = 0; j < V; ++j) sums[j] += factor * Load<W>(row + column + j * W);
    }
    UNROLL for (int j = 0; j < V; ++j) Store<W>(out + column + j * W, sums[j]);
  });
}

// out[k] = row k . `other`, for k in `span`
INLINE void DotEach(const Scattered& from, Range span, const float* other, float* out) {
  for (int64_t k = span.begin; k < span.end; ++k) out[k] = 0;
  ForEachTile(from.width, [&](auto vectors, auto lanes, int64_t column) {
    constexpr int V = decltype(vectors)::value, W = decltype(lanes)::value;
    Vector<W> held[V];
    UNROLL for (int j = 0; j < V; ++j) held[j] = Load<W>(other + column + j * W);
    for (int64_t k = span.begin; k < span.end; ++k) {
      from.Prefetch<V * W>(k, column);
      const float* row = from.Row(k);
      if (!row) continue;
      Vector<W> sums[2] = {};
      UNROLL for (int j = 0; j < V; ++j) sums[j % 2] += held[j] * Load<W>(row + column + j * W);
      out[k] += Sum<W>(sums[0] + sums[1]);
    }
  });
}

}  // namespace
}  // namespace partition
