// The kernels that pass values along a graph's connections, for one thread's share of the rows.
// The vector axis is a whole row, [feature, batch], so they suit a batch of one.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "tiles.h"
#include "transpose.h"

namespace partition {
namespace {

constexpr int64_t kRowsAtOnce = 32;  // whose connections stay in the cache from tile to tile
constexpr int64_t kConnectionsAhead = 12;

// As ForEachTile, but no vector crosses a multiple of `unit` floats.
template <int W = LANES, typename Visit>
INLINE void ForEachTileWithin(int64_t width, int64_t unit, Visit tile, int64_t column = 0) {
  if (unit == width || unit % W == 0) {
    auto all = [&](auto vectors) {
      constexpr int kFloats = decltype(vectors)::value * W;
      for (; width - column >= kFloats; column += kFloats) tile(vectors, Number<W>{}, column);
    };
    if constexpr (W == LANES) all(Number<8>{});
    all(Number<4>{}), all(Number<1>{});
  }
  if constexpr (W > 1) {
    if (column < width) ForEachTileWithin<W / 2>(width, unit, tile, column);
  }
}

// Where the weights of a tile's vectors lie among those of a connection.
template <int V, int W>
struct Heads {
  INLINE Heads(const Passing& call, int64_t column) {
    UNROLL for (int j = 0; j < V; ++j) {
      const uint32_t at = column + j * W;
      of[j] = at / uint32_t(call.width / call.heads) * call.examples + at % uint32_t(call.examples);
    }
  }
  int64_t of[V];
};

// Calls tile(V, W, whether each lane has a weight of its own, rows, column).
template <typename Visit>
INLINE void ForEachWeightedTile(const Passing& call, Range rows, Visit tile) {
  for (int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range some{first, Min(first + kRowsAtOnce, rows.end)};
    if (call.examples == 1) {
      ForEachTileWithin(call.width, call.width / call.heads, [&](auto v, auto w, int64_t column) {
        tile(v, w, Number<false>{}, some, column);
      });
    } else {
      ForEachTileWithin(call.width, call.examples, [&](auto v, auto w, int64_t column) {
        tile(v, w, Number<true>{}, some, column);
      });
    }
  }
}

// The row that connection k reads, or null.
INLINE const float* ReadBy(const Passing& call, int64_t k) {
  const uint32_t site = call.read ? call.read[k] : k;
  return site < call.x.held.end ? SiteOf(call.x, site, call.width) : nullptr;
}

template <int Floats>
INLINE void PrefetchRow(const Passing& call, int64_t k, int64_t column) {
  if constexpr (Floats >= 16) {
    if (const float* row = ReadBy(call, Min(k + kConnectionsAhead, call.count - 1))) {
      UNROLL for (int j = 0; j < Floats; j += 16) __builtin_prefetch(row + column + j);
    }
  }
}

// Whether some rows' entries of a table are all below `limit`.
INLINE bool Below(const int32_t* table, const int32_t* starts, Range rows, uint32_t limit) {
  uint32_t most = 0;
  for (int64_t k = starts[rows.begin], end = starts[rows.end]; k < end; ++k) {
    most = most > uint32_t(table[k]) ? most : table[k];
  }
  return most < limit;
}

// A row of one vector takes so few instructions that checks would double them. So if a chunk reads
// only the part, and has one weight for a connection, it is checked at once.
enum Reading { kChecked, kPlain, kPermuted };

template <int V, int W, bool ByLane, typename Visit>
INLINE void WithReading(const Passing& call, Range rows, Visit visit) {
  if constexpr (V == 1 && !ByLane) {
    if (call.width == W && call.weights == 1 && call.read &&
        Below(call.read, call.starts, rows, call.x.split)) {
      if (!call.weight_of) return visit(Number<kPlain>{});
      if (Below(call.weight_of, call.starts, rows, call.count)) return visit(Number<kPermuted>{});
    }
  }
  visit(Number<kChecked>{});
}

template <int V, int W, bool ByLane, int How>
void SumTile(const Passing& given, Range rows, int64_t column, float* y) {
  const Passing call = given;  // a copy, which no store can alias
  const Heads<V, W> heads(call, column);
  constexpr int kChains = V == 1 ? 4 : 1;  // of sums, so that none waits for the last
  for (int64_t r = rows.begin; r < rows.end; ++r, y += call.width) {
    Vector<W> sums[kChains][V] = {};
    auto add = [&](int64_t k, Vector<W>* to) __attribute__((always_inline)) {
      if constexpr (How != kChecked) {
        const float w = call.w[How == kPlain ? k : call.weight_of[k]];
        to[0] += w * Load<W>(call.x.part + int64_t(call.read[k]) * W);
      } else {
        PrefetchRow<V * W>(call, k, column);
        const float* row = ReadBy(call, k);
        const uint32_t number = call.weight_of ? call.weight_of[k] : k;
        if (!row || number >= call.count) return;
        const float* w = call.w + number * call.weights;
        UNROLL for (int j = 0; j < V; ++j) {
          to[j] += Load<ByLane ? W : 1>(w + heads.of[j]) * Load<W>(row + column + j * W);
        }
      }
    };
    int64_t k = call.starts[r];
    const int64_t end = call.starts[r + 1];
    for (; kChains > 1 && k + kChains <= end; k += kChains) {
      UNROLL for (int i = 0; i < kChains; ++i) add(k + i, sums[i]);
    }
    for (; k < end; ++k) add(k, sums[0]);
    UNROLL for (int j = 0; j < V; ++j) {
      UNROLL for (int i = 1; i < kChains; ++i) sums[0][j] += sums[i][j];
      Store<W>(y + column + j * W, sums[0][j]);
    }
  }
}

void GraphSums(const Passing& call, Range rows, float* y) {
  ForEachWeightedTile(call, rows, [&](auto v, auto w, auto by_lane, Range some, int64_t column) {
    constexpr int V = decltype(v)::value, W = decltype(w)::value, kByLane = decltype(by_lane)::value;
    WithReading<V, W, kByLane>(call, some, [&](auto how) {
      SumTile<V, W, kByLane, decltype(how)::value>(call, some, column,
                                                   y + (some.begin - rows.begin) * call.width);
    });
  });
}

// The sums of four vectors.
template <int W>
INLINE Vector<4> Sums(const Vector<W> (&of)[4]) {
  if constexpr (W == 4) {
    const Vector<4> a = Mix<4, 0, 1, 4, 5>(of[0], of[1]) + Mix<4, 2, 3, 6, 7>(of[0], of[1]);
    const Vector<4> b = Mix<4, 0, 1, 4, 5>(of[2], of[3]) + Mix<4, 2, 3, 6, 7>(of[2], of[3]);
    return Mix<4, 0, 2, 4, 6>(a, b) + Mix<4, 1, 3, 5, 7>(a, b);
  } else {
    return Vector<4>{Sum<W>(of[0]), Sum<W>(of[1]), Sum<W>(of[2]), Sum<W>(of[3])};
  }
}

// For rows of one vector, with one weight for a connection.
template <int W, int How>
void NarrowDots(const Passing& given, Range rows, const float* dy, float* dw) {
  const Passing call = given;
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const Vector<W> held = Load<W>(dy + r * W);
    auto times = [&](int64_t k) __attribute__((always_inline)) {
      const float* row = How == kChecked ? ReadBy(call, k) : call.x.part + int64_t(call.read[k]) * W;
      return How == kChecked && !row ? Vector<W>{} : held * Load<W>(row);
    };
    int64_t k = call.starts[r];
    const int64_t end = call.starts[r + 1];
    for (; k + 4 <= end; k += 4) {
      Store<4>(dw + k, Sums<W>({times(k), times(k + 1), times(k + 2), times(k + 3)}));
    }
    for (; k < end; ++k) dw[k] = Sum<W>(times(k));
  }
}

template <int V, int W, bool ByLane>
void DotTile(const Passing& given, Range rows, int64_t column, const float* dy, float* dw) {
  const Passing call = given;
  const Heads<V, W> heads(call, column);
  const bool one_head = heads.of[0] == heads.of[V - 1];
  if (column == 0) {
    Zero(dw + call.starts[rows.begin] * call.weights, dw + call.starts[rows.end] * call.weights);
  }
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    Vector<W> held[V];
    UNROLL for (int j = 0; j < V; ++j) held[j] = Load<W>(dy + r * call.width + column + j * W);
    for (int64_t k = call.starts[r], end = call.starts[r + 1]; k < end; ++k) {
      PrefetchRow<V * W>(call, k, column);
      const float* row = ReadBy(call, k);
      if (!row) continue;
      float* out = dw + k * call.weights;
      Vector<W> products[V];
      UNROLL for (int j = 0; j < V; ++j) products[j] = held[j] * Load<W>(row + column + j * W);
      if constexpr (ByLane) {
        UNROLL for (int j = 0; j < V; ++j) {
          Store<W>(out + heads.of[j], Load<W>(out + heads.of[j]) + products[j]);
        }
      } else if (one_head) {
        UNROLL for (int j = 1; j < V; ++j) products[0] += products[j];
        out[heads.of[0]] += Sum<W>(products[0]);
      } else {
        UNROLL for (int j = 0; j < V; ++j) out[heads.of[j]] += Sum<W>(products[j]);
      }
    }
  }
}

void GraphDots(const Passing& call, Range rows, const float* dy, float* dw) {
  ForEachWeightedTile(call, rows, [&](auto v, auto w, auto by_lane, Range some, int64_t column) {
    constexpr int V = decltype(v)::value, W = decltype(w)::value, kByLane = decltype(by_lane)::value;
    if constexpr (V == 1 && !kByLane) {
      if (call.width == W && call.weights == 1) {
        return WithReading<V, W, kByLane>(call, some, [&](auto how) {
          NarrowDots<W, decltype(how)::value != kChecked>(call, some, dy, dw);
        });
      }
    }
    DotTile<V, W, kByLane>(call, some, column, dy, dw);
  });
}

void GraphGather(const Passing& given, Range connections, float* y) {
  const Passing call = given;
  for (int64_t first = connections.begin; first < connections.end; first += kRowsAtOnce) {
    ForEachTile<4>(call.width, [&](auto vectors, auto lanes, int64_t column) {
      constexpr int V = decltype(vectors)::value, W = decltype(lanes)::value;
      for (int64_t k = first; k < Min(first + kRowsAtOnce, connections.end); ++k) {
        PrefetchRow<V * W>(call, k, column);
        const float* row = ReadBy(call, k);
        UNROLL for (int j = 0; j < V; ++j) {
          const int64_t at = column + j * W;
          Store<W>(y + k * call.width + at, row ? Load<W>(row + at) : Vector<W>{});
        }
      }
    });
  }
}

// Calls visit(W, the row, its first and last value in one column) for rows of `width` floats.
template <typename Visit>
INLINE void ForEachColumn(const int32_t* starts, int64_t width, Range rows, Visit visit) {
  ForEachTile<1>(width, [&](auto, auto lanes, int64_t column) {
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const Range values{starts[r] * width + column, starts[r + 1] * width + column};
      visit(lanes, r * width + column, values);
    }
  });
}

// A NaN is the largest, as it is in XLA. Of no values, it is zero.
template <int W>
INLINE Vector<W> Largest(const float* e, Range values, int64_t width) {
  Vector<W> best = values.begin < values.end ? Load<W>(e + values.begin) : Vector<W>{};
  for (int64_t at = values.begin + width; at < values.end; at += width) {
    const Vector<W> in = Load<W>(e + at);
    best = in > best ? in : best;
    best = in != in ? in : best;
  }
  return best;
}

void GraphLargest(const int32_t* starts, int64_t width, const float* e, Range rows, float* y) {
  for (int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range some{first, Min(first + kRowsAtOnce, rows.end)};
    ForEachColumn(starts, width, some, [&](auto lanes, int64_t at, Range values) {
      constexpr int W = decltype(lanes)::value;
      Store<W>(y + at, Largest<W>(e, values, width));
    });
  }
}

// Of values that are not positive: 2^n times a Taylor series, for the n that leaves the least.
INLINE Vector<LANES> Exp(Vector<LANES> x) {
  typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
  constexpr float kRounding = 3 << 22;  // a sum with this has the whole number in its last bits
  const Vector<LANES> shifted = x * 1.44269504f + kRounding, n = shifted - kRounding;
  const Vector<LANES> rest = x - n * 0.693145752f - n * 1.42860677e-6f;
  Vector<LANES> series = Vector<LANES>{} + 1;
  UNROLL for (int i = 7; i > 0; --i) series = series * (rest * (1.0f / i)) + 1;
  const auto power = (Vector<LANES>)(((Bits)shifted + 127) << 23);
  return x < -87 ? Vector<LANES>{} : series * power;
}

void GraphSoftmax(const int32_t* starts, int64_t width, const float* e, Range rows, float* y) {
  for (int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range some{first, Min(first + kRowsAtOnce, rows.end)};
    ForEachColumn(starts, width, some, [&](auto lanes, int64_t, Range values) {
      constexpr int W = decltype(lanes)::value;
      const Vector<W> largest = Largest<W>(e, values, width);
      for (int64_t at = values.begin; at < values.end; at += width) {
        Store<W>(y + at, Load<W>(e + at) - largest);
      }
    });
    float *at = y + starts[some.begin] * width, *end = y + starts[some.end] * width;
    for (; end - at >= LANES; at += LANES) Store<LANES>(at, Exp(Load<LANES>(at)));
    float tail[LANES] = {};
    for (int i = 0; i < end - at; ++i) tail[i] = at[i];
    Store<LANES>(tail, Exp(Load<LANES>(tail)));
    for (int i = 0; i < end - at; ++i) at[i] = tail[i];
    ForEachColumn(starts, width, some, [&](auto lanes, int64_t, Range values) {
      constexpr int W = decltype(lanes)::value;
      Vector<W> sum = {};
      for (int64_t at = values.begin; at < values.end; at += width) sum += Load<W>(y + at);
      const Vector<W> share = 1 / sum;
      for (int64_t at = values.begin; at < values.end; at += width) {
        Store<W>(y + at, Load<W>(y + at) * share);
      }
    });
  }
}

}  // namespace
}  // namespace partition
