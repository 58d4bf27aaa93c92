// A transposition in registers. Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "tiles.h"

namespace partition {
namespace {

#if __has_builtin(__builtin_shufflevector)
#define SHUFFLE __builtin_shufflevector
// More rows at once would evict each other from the cache, if they lie a power of two apart.
constexpr int kBand = LANES >= 8 ? 8 : 4;
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
constexpr int kBand = 4;
#endif

// In each group of four lanes: those at A, B, C and D of the group in `a` followed by that in `b`.
template <int W, int A, int B, int C, int D>
INLINE Vector<W> Mix(Vector<W> a, Vector<W> b) {
  if constexpr (W == 4) {
    return SHUFFLE(a, b, A, B, C, D);
  } else {
#if __has_builtin(__builtin_shufflevector)
    constexpr int i = A + (A & 4), j = B + (B & 4), k = C + (C & 4), l = D + (D & 4);
    return SHUFFLE(a, b, i, j, k, l, i + 4, j + 4, k + 4, l + 4);
#endif
  }
}

// W rows by 4 columns.
template <int W>
INLINE void TransposeBlock(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Vector<W> in[4];
  UNROLL for (int k = 0; k < 4; ++k) {
    const Vector<4> upper = Load<4>(from + k * from_stride);
    if constexpr (W == 4) {
      in[k] = upper;
    } else {
#if __has_builtin(__builtin_shufflevector)
      in[k] = SHUFFLE(upper, Load<4>(from + (k + 4) * from_stride), 0, 1, 2, 3, 4, 5, 6, 7);
#endif
    }
  }
  const Vector<W> a = Mix<W, 0, 4, 1, 5>(in[0], in[1]), b = Mix<W, 0, 4, 1, 5>(in[2], in[3]);
  const Vector<W> c = Mix<W, 2, 6, 3, 7>(in[0], in[1]), d = Mix<W, 2, 6, 3, 7>(in[2], in[3]);
  Store<W>(to, Mix<W, 0, 1, 4, 5>(a, b));
  Store<W>(to + to_stride, Mix<W, 2, 3, 6, 7>(a, b));
  Store<W>(to + 2 * to_stride, Mix<W, 0, 1, 4, 5>(c, d));
  Store<W>(to + 3 * to_stride, Mix<W, 2, 3, 6, 7>(c, d));
}

// to[j, i] = from[i, j]
template <int W = kBand>
void Transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride, int64_t rows,
               int64_t columns) {
  const int64_t whole_rows = rows & -W, whole_columns = columns & -4;
  auto block = [&](int64_t i, int64_t j) {
    TransposeBlock<W>(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
  };
  // Lines that lie far apart evict each other from the cache, so those are finished first.
  if (from_stride >= to_stride) {
    for (int64_t i = 0; i < whole_rows; i += W) {
      for (int64_t j = 0; j < whole_columns; j += 4) block(i, j);
    }
  } else {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      for (int64_t i = 0; i < whole_rows; i += W) block(i, j);
    }
  }
  const int64_t covered = W == 4 ? rows : whole_rows;
  for (int64_t i = 0; i < covered; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_stride + i] = from[i * from_stride + j];
    }
  }
  if constexpr (W > 4) {
    if (covered == rows) return;
    Transpose<4>(from + covered * from_stride, from_stride, to + covered, to_stride, rows - covered,
                 columns);
  }
}

}  // namespace
}  // namespace partition
