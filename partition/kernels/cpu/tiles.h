// Small matrix products held in registers, for vectors of LANES floats and REGISTERS registers.
//
// This is compiled once for each instruction set, so it has internal linkage and uses no template
// of the standard library: the linker could hand one build's copy to another build.
#pragma once

#include <cstdint>

#include "product.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace partition {
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

template <int W>
struct Lanes {
  typedef float Type __attribute__((vector_size(4 * W)));
  // Loads go through this type: after a memcpy, GCC keeps the tile's sums on the stack.
  typedef float InMemory __attribute__((vector_size(4 * W), aligned(4), may_alias));
};
template <>
struct Lanes<1> {
  typedef float Type, InMemory;
};
template <int W>
using Vector = typename Lanes<W>::Type;

template <int W>
INLINE Vector<W> Load(const float* from) {
  return *reinterpret_cast<const typename Lanes<W>::InMemory*>(from);
}

template <int W>
INLINE void Store(float* to, Vector<W> value) {
  *reinterpret_cast<typename Lanes<W>::InMemory*>(to) = value;
}

template <int W>
INLINE float Sum(Vector<W> value) {
  if constexpr (W == 1) {
    return value;
  } else {
    float lanes[W];
    Store<W>(lanes, value);
    return Sum<W / 2>(Load<W / 2>(lanes) + Load<W / 2>(lanes + W / 2));
  }
}

INLINE float Total(const float* values, int64_t count) {
  Vector<LANES> sums = {};
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) sums += Load<LANES>(values + i);
  float sum = Sum<LANES>(sums);
  for (; i < count; ++i) sum += values[i];
  return sum;
}

constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE const float* SiteOf(const Inputs& x, int64_t site, int64_t width) {
  return site < x.split ? x.part + (site - x.held.begin) * width
                        : x.halo + (site - x.split) * width;
}

INLINE void Zero(float* begin, float* end) {
  if (end > begin) __builtin_memset(begin, 0, (end - begin) * sizeof(float));
}

template <int N>
struct Number {
  static constexpr int value = N;
};

// Covers `batch` columns with calls of tile(Number<V>, Number<W>, column): V vectors of W lanes.
template <int V = 8, int W = LANES, typename Visit>
INLINE void ForEachTile(int64_t batch, Visit tile, int64_t column = 0) {
  for (; batch - column >= V * W; column += V * W) tile(Number<V>{}, Number<W>{}, column);
  if (column == batch) return;
  if constexpr (V > 1) {
    ForEachTile<V / 2, W>(batch, tile, column);
  } else if constexpr (W > 1) {
    ForEachTile<1, W / 2>(batch, tile, column);
  }
}

// A stretch of the summed axis: `depth` steps, starting at `a` and `b`.
struct Span {
  const float *a, *b;
  int64_t depth;
};

// c[m, n] (+)= sum over the spans and their steps k of a(m, k) * b[k, n].
// Elements of a are broadcast, and n is the vector axis.
struct Operands {
  const Span* spans;
  int count;
  int64_t stride;   // of a: between steps k if it is stored [k, m], between rows if [m, k]
  int64_t columns;  // of b and c
  float* c;
};

// Weights are read or written once, and inputs a run at a time: in bursts that the processor does
// not see coming. So the tiles ask for what lies this many floats further on.
constexpr int64_t kAhead = 768;

template <int Floats>
INLINE void PrefetchAfter(const float* from) {
  UNROLL for (int i = 0; i < Floats; i += 16) __builtin_prefetch(from + kAhead + i);
}

// Keeps the compiler from working out all that follows from a pointer in advance, on the stack.
template <typename T>
INLINE void Hide(T*& pointer) {
  asm("" : "+r"(pointer));
}

constexpr int64_t kStepsAhead = 64;

// a is stored [k, m]; or [m, k], in one span or in several.
enum Layout { kDepthMajor, kRowMajor, kRowMajorSpans };

// M rows by V vectors of W lanes, at row m and column n. The last vector ends with the row at the
// latest. It then overlaps the one before, and both store the same sums there.
template <Layout L, bool Add, int M, int V, int W>
INLINE void Tile(const Operands& op, int64_t m, int64_t n) {
  const int64_t row = L == kDepthMajor ? 1 : op.stride, step = L == kDepthMajor ? op.stride : 1;
  const int64_t columns = op.columns, last = V == 1 ? 0 : Min((V - 1) * W, columns - n - W);
  auto at = [=](int j) { return j < V - 1 ? j * W : last; };
  float* c = op.c + m * columns + n;
  Vector<W> sums[M][V] = {};
  for (int s = 0; s < (L == kRowMajor ? 1 : op.count); ++s) {
    const float *a = op.spans[s].a + m * row, *b = op.spans[s].b + n;
    const float* stream = a;
    for (int64_t k = op.spans[s].depth; k > 0; --k, a += step, b += columns, stream += M) {
      if (L == kRowMajor) PrefetchAfter<1>(stream);
      if (L == kDepthMajor) __builtin_prefetch(a + kStepsAhead * step, 0, 2);
      if constexpr (M * V + V >= REGISTERS) {
        Vector<W> factors[M];
        UNROLL for (int i = 0; i < M; ++i) factors[i] = a[i * row] - Vector<W>{};
        UNROLL for (int j = 0; j < V; ++j) {
          Vector<W> vector = Load<W>(b + at(j));
#ifdef __AVX__
          // Or it would be loaded again for each row. Clang has no register for a narrower one.
          if constexpr (W >= 4) asm("" : "+x"(vector));
#endif
          UNROLL for (int i = 0; i < M; ++i) sums[i][j] += factors[i] * vector;
        }
        continue;
      }
      Vector<W> vectors[V];
      UNROLL for (int j = 0; j < V; ++j) vectors[j] = Load<W>(b + at(j));
      UNROLL for (int i = 0; i < M; ++i) {
        UNROLL for (int j = 0; j < V; ++j) sums[i][j] += a[i * row] * vectors[j];
      }
    }
  }
  UNROLL for (int i = 0; i < M; ++i, c += columns) {
    Hide(c);
    if (L == kRowMajor) PrefetchAfter<V * W>(c);
    if (Add) UNROLL for (int j = 0; j < V; ++j) sums[i][j] += Load<W>(c + at(j));
    UNROLL for (int j = 0; j < V; ++j) Store<W>(c + at(j), sums[i][j]);
  }
}

// Up to LANES columns: in one vector, or else in two that overlap.
template <Layout L, bool Add, int M, int W>
INLINE void Narrow(const Operands& op, int64_t m) {
  if (op.columns == W) return Tile<L, Add, M, 1, W>(op, m, 0);
  if constexpr (W > 1 && W < LANES) {
    if (op.columns > W) return Tile<L, Add, M, 2, W>(op, m, 0);
  }
  if constexpr (W > 1) Narrow<L, Add, M, W / 2>(op, m);
}

constexpr int64_t Vectors(int64_t columns) { return (columns + LANES - 1) / LANES; }

// All the columns from n on, in tiles of two to V vectors. With V = 2, they are an even number.
template <Layout L, bool Add, int M, int V>
INLINE void Columns(const Operands& op, int64_t m, int64_t n) {
  for (int64_t left; (left = Vectors(op.columns - n)) >= V && left != V + 1; n += V * LANES) {
    Tile<L, Add, M, V, LANES>(op, m, n);
  }
  if constexpr (V > 2) {
    if (n < op.columns) Columns<L, Add, M, V - 1>(op, m, n);
  }
}

// In vectors. Three rows by four just fit 16 registers, if only one vector is loaded at a time.
constexpr int Widest(Layout layout, int rows) {
  return layout != kDepthMajor && rows == 3 ? 4 : Min(4, (REGISTERS - 1) / (rows + 1));
}

// `blocks` blocks of `height` rows, from row m on.
template <Layout L, bool Add, int M = 8>
void Rows(const Operands& operands, int64_t m, int64_t height, int64_t blocks) {
  if constexpr (M > 1) {
    if (height < M) return Rows<L, Add, M - 1>(operands, m, height, blocks);
  }
  const Operands op = operands;  // a copy, which no store to c can alias
  if (op.columns <= LANES) {
    for (; blocks > 0; --blocks, m += M) Narrow<L, Add, M, LANES>(op, m);
  } else if constexpr (constexpr int V = Widest(L, M); V > 1) {
    for (; blocks > 0; --blocks, m += M) Columns<L, Add, M, V>(op, m, 0);
  }
}

template <Layout L, bool Add>
INLINE void Multiply(const Operands& op, int64_t rows) {
  // The fewer vectors a row has, the more rows it takes to fill the registers.
  const bool single = op.columns <= LANES && !(op.columns & (op.columns - 1));
  const int64_t vectors = single ? 1 : Max(2, Vectors(op.columns));
  int64_t tallest = vectors < 2 ? 8 : vectors == 2 || vectors == 4 ? 6 : 4;
  if (L != kDepthMajor && vectors % 4 == 0) tallest = 3;
  if (REGISTERS > 16) tallest = vectors < 4 ? 8 : 6;
  if (rows <= tallest) return Rows<L, Add>(op, 0, rows, 1);
  // Blocks of nearly one height, so that none is left with a row or two.
  const int64_t blocks = (rows + tallest - 1) / tallest;
  const int64_t height = rows / blocks, taller = rows % blocks;
  if (taller) Rows<L, Add>(op, 0, height + 1, taller);
  Rows<L, Add>(op, taller * (height + 1), height, blocks - taller);
}

}  // namespace
}  // namespace partition
