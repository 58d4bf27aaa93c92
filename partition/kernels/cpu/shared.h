// Products with one kernel for all sites, when the examples are too few to fill a vector. A tile's
// rows are then several sites, and its columns are features.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "tiles.h"

namespace partition {
namespace {

// The kernel is cut into panels, which are that many vectors wide.
constexpr int PanelVectors(int64_t columns) {
  return columns <= LANES ? 1 : REGISTERS > 16 && Vectors(columns) % 4 == 0 ? 4 : 2;
}

// Calls visit(Number<V>) with that width.
template <typename Visit>
INLINE void WithPanel(int64_t columns, Visit visit) {
  if constexpr (REGISTERS > 16) {
    if (PanelVectors(columns) == 4) return visit(Number<4>{});
  }
  PanelVectors(columns) == 2 ? visit(Number<2>{}) : visit(Number<1>{});
}

// From w[tap, depth, column], or w[tap, column, depth], to [panel, tap, depth, column].
void SharedPack(const Shared& op, const float* w, bool transposed, float* to) {
  const int64_t width = PanelVectors(op.columns) * LANES;
  const int64_t down = transposed ? 1 : op.columns, across = transposed ? op.depth : 1;
  for (int64_t n = 0; n < op.columns; n += width) {
    const int64_t count = Min(width, op.columns - n);
    for (int64_t t = 0; t < op.taps; ++t) {
      const float* from = w + t * op.depth * op.columns + n * across;
      for (int64_t k = 0; k < op.depth; ++k, from += down, to += width) {
        for (int64_t j = 0; j < count; ++j) to[j] = from[j * across];
        Zero(to + count, to + width);
      }
    }
  }
}

INLINE const float* Tapped(const Shared& op, int64_t site, int64_t tap) {
  const uint32_t input = op.table[site * op.taps + tap];
  if (__builtin_expect(input < op.x.split, true)) return op.x.part + input * (op.depth * op.batch);
  return input < op.x.held.end ? SiteOf(op.x, input, op.depth * op.batch) : nullptr;
}

constexpr int64_t kSitesAhead = 24;

// Of a window that slides on, only the last tap reads sites that are not yet in the cache.
INLINE void PrefetchLast(const Shared& op, int64_t first, int64_t count, int64_t end) {
  for (int64_t s = first; s < Min(first + count, end); ++s) {
    const float* x = Tapped(op, s, op.taps - 1);
    for (int64_t i = 0; x && i < op.depth * op.batch; i += 16) __builtin_prefetch(x + i, 0, 2);
  }
}

struct SharedRow {
  int32_t site, example;
};

// Sites with the same first tap come together, so that a tile can skip the taps that none of its
// sites has. That is most of them in the gradient of a strided window.
INLINE int64_t ListRows(const Shared& op, Range sites, SharedRow* rows) {
  int64_t firsts[kSharedRows], count = 0;
  const int64_t size = sites.end - sites.begin;
  for (int64_t i = 0; i < size; ++i) {
    for (firsts[i] = 0; firsts[i] < op.taps && !Tapped(op, sites.begin + i, firsts[i]);) ++firsts[i];
  }
  for (int64_t i = 0; i < size; ++i) {
    for (int64_t j = i, first = firsts[i]; first >= 0 && j < size; ++j) {
      if (firsts[j] != first) continue;
      for (int32_t b = 0; b < op.batch; ++b) rows[count++] = {int32_t(sites.begin + j), b};
      firsts[j] = -1;
    }
  }
  return count;
}

template <int M, int V>
INLINE void SharedTile(const Shared& op, const SharedRow* rows, const float* panel, float* found) {
  Vector<LANES> sums[M][V] = {};
  const int64_t batch = op.batch, end = op.depth * batch;
  for (int64_t t = 0; t < op.taps; ++t) {
    const float *a[M], *b = panel + t * op.depth * V * LANES;
    bool any = false;
    UNROLL for (int i = 0; i < M; ++i) {
      const float* site = Tapped(op, rows[i].site, t);
      a[i] = site ? site + rows[i].example : op.zeros, any |= site != nullptr;
    }
    for (int64_t k = any ? 0 : end; k < end; k += batch, b += V * LANES) {
      Vector<LANES> vectors[V];
      UNROLL for (int j = 0; j < V; ++j) vectors[j] = Load<LANES>(b + j * LANES);
      UNROLL for (int i = 0; i < M; ++i) {
        UNROLL for (int j = 0; j < V; ++j) sums[i][j] += a[i][k] * vectors[j];
      }
    }
  }
  UNROLL for (int i = 0; i < M; ++i) {
    UNROLL for (int j = 0; j < V; ++j) Store<LANES>(found + (i * V + j) * LANES, sums[i][j]);
  }
}

void SharedProduct(const Shared& given, const float* packed, Bias bias, bool rectify, float* y,
                   Range sites) {
  WithPanel(given.columns, [&](auto vectors) {
    const Shared op = given;  // a copy, which no store can alias
    constexpr int V = decltype(vectors)::value, N = V * LANES, M = 8 * V < REGISTERS ? 8 : 6;
    const int64_t batch = op.batch, columns = op.columns, step = kSharedRows / batch;
    SharedRow rows[kSharedRows + M];
    alignas(64) float found[M * N];
    for (int64_t first = sites.begin; first < sites.end; first += step) {
      const int64_t count = ListRows(op, {first, Min(first + step, sites.end)}, rows);
      for (int i = 0; i < M; ++i) rows[count + i] = rows[count - 1];
      for (int64_t n = 0; n < columns; n += N) {
        const int64_t width = Min(N, columns - n);
        for (int64_t r = 0; r < count; r += M) {
          if (n == 0) PrefetchLast(op, rows[r].site + kSitesAhead, M, sites.end);
          SharedTile<M, V>(op, rows + r, packed + n * op.taps * op.depth, found);
          for (int64_t i = 0; i < Min(M, count - r); ++i) {
            const auto [site, example] = rows[r + i];
            float *own = found + i * N, *to = y + ((site - sites.begin) * columns + n) * batch;
            const float* added = bias.values ? bias.values + site * bias.stride + n : op.zeros;
            if (batch == 1 && width == N) {
              UNROLL for (int j = 0; j < N; j += LANES) {
                const Vector<LANES> sum = Load<LANES>(own + j) + Load<LANES>(added + j), zero = {};
                Store<LANES>(to + j, rectify ? (sum < 0 ? zero : sum) : sum);
              }
              continue;
            }
            for (int64_t j = 0; j < width; ++j) own[j] += added[j];
            for (int j = 0; rectify && j < N; ++j) own[j] = own[j] < 0 ? 0 : own[j];
            for (int64_t j = 0; j < width; ++j) to[j * batch + example] = own[j];
          }
        }
      }
    }
  });
}

// One example of one site: what it reads through some tap, and its cotangent.
struct Pair {
  const float *x, *dy;
};

// Adds to the rows of dw from `m` on, each of which has `width` columns here.
template <int M, int V>
void SharedOuter(const Shared& op, const Pair* pairs, int64_t count, int64_t m, int64_t width,
                 float* dw) {
  const int64_t batch = op.batch;
  for (; m + M <= op.depth; m += M) {
    Vector<LANES> sums[M][V] = {};
    for (int64_t k = 0; k < count; ++k) {
      const float* a = pairs[k].x + m * batch;
      Vector<LANES> vectors[V];
      UNROLL for (int j = 0; j < V; ++j) vectors[j] = Load<LANES>(pairs[k].dy + j * LANES);
      UNROLL for (int i = 0; i < M; ++i) {
        UNROLL for (int j = 0; j < V; ++j) sums[i][j] += a[i * batch] * vectors[j];
      }
    }
    UNROLL for (int i = 0; i < M; ++i) {
      float *to = dw + (m + i) * op.columns, found[V * LANES];
      const bool whole = width == V * LANES;
      UNROLL for (int j = 0; j < V; ++j) {
        if (whole) Store<LANES>(to + j * LANES, Load<LANES>(to + j * LANES) + sums[i][j]);
        else Store<LANES>(found + j * LANES, sums[i][j]);
      }
      for (int64_t j = 0; !whole && j < width; ++j) to[j] += found[j];
    }
  }
  if constexpr (M > 1) {
    if (m < op.depth) SharedOuter<M == 6 ? 4 : M - 1, V>(op, pairs, count, m, width, dw);
  }
}

void SharedGradient(const Shared& given, const float* dy, float* dw, Range sites, Range taps) {
  WithPanel(given.columns, [&](auto vectors) {
    const Shared op = given;  // a copy, which no store can alias
    constexpr int V = decltype(vectors)::value, N = V * LANES, M = 8 * V < REGISTERS ? 8 : 6;
    const int64_t batch = op.batch, columns = op.columns, step = kSharedRows / batch;
    alignas(64) float panel[kSharedRows * N];
    Pair pairs[kSharedRows];
    for (int64_t first = sites.begin; first < sites.end; first += step) {
      const int64_t size = Min(step, sites.end - first);
      for (int64_t n = 0; n < columns; n += N) {
        const int64_t width = Min(N, columns - n);
        for (int64_t i = 0; i < size; ++i) {
          const float* from = dy + ((first + i) * columns + n) * batch;
          if (batch == 1 && width == N) __builtin_memcpy(panel + i * N, from, sizeof(float) * N);
          else for (int64_t b = 0; b < batch; ++b) {
            float* to = panel + (i * batch + b) * N;
            for (int64_t j = 0; j < width; ++j) to[j] = from[j * batch + b];
            Zero(to + width, to + N);
          }
        }
        for (int64_t t = taps.begin; t < taps.end; ++t) {
          if (n == 0) {  // a share of what the next sites read
            const int64_t share = size / (taps.end - taps.begin) + 1;
            const int64_t next = first + size + (t - taps.begin) * share;
            PrefetchLast(op, next, share, sites.end);
            const int64_t end = Min(next + share, sites.end) * columns * batch;
            for (int64_t i = next * columns * batch; i < end; i += 16) {
              __builtin_prefetch(dy + i, 0, 2);
            }
          }
          int64_t count = 0;
          for (int64_t i = 0; i < size; ++i) {
            const float* x = Tapped(op, first + i, t);
            if (!x) continue;
            pairs[count++] = {x, panel + i * batch * N};
            for (int64_t b = 1; b < batch; ++b) pairs[count++] = {x + b, panel + (i * batch + b) * N};
          }
          SharedOuter<M, V>(op, pairs, count, 0, width, dw + t * op.depth * columns + n);
        }
      }
    }
  });
}

}  // namespace
}  // namespace partition
