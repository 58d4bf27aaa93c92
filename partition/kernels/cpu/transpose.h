// A transposition in blocks of 4 by 4, which every instruction set does in registers.
// It has internal linkage, because it is compiled for several of them.
#pragma once

#include <cstdint>

namespace partition {
namespace {

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
typedef int FourIndices __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, FourIndices{__VA_ARGS__})
#endif

inline void TransposeBlock(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  Four in[4];
  for (int k = 0; k < 4; ++k) in[k] = *reinterpret_cast<const Four*>(from + k * from_stride);
  const Four a = SHUFFLE(in[0], in[1], 0, 4, 1, 5), b = SHUFFLE(in[2], in[3], 0, 4, 1, 5);
  const Four c = SHUFFLE(in[0], in[1], 2, 6, 3, 7), d = SHUFFLE(in[2], in[3], 2, 6, 3, 7);
  const Four out[4] = {SHUFFLE(a, b, 0, 1, 4, 5), SHUFFLE(a, b, 2, 3, 6, 7),
                       SHUFFLE(c, d, 0, 1, 4, 5), SHUFFLE(c, d, 2, 3, 6, 7)};
  for (int k = 0; k < 4; ++k) *reinterpret_cast<Four*>(to + k * to_stride) = out[k];
}

// to[j, i] = from[i, j]
inline void Transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t columns) {
  const int64_t whole_rows = rows & -4, whole_columns = columns & -4;
  auto block = [&](int64_t i, int64_t j) {
    TransposeBlock(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
  };
  // Lines that lie far apart evict each other from the cache, so those are finished first.
  if (from_stride >= to_stride) {
    for (int64_t i = 0; i < whole_rows; i += 4) {
      for (int64_t j = 0; j < whole_columns; j += 4) block(i, j);
    }
  } else {
    for (int64_t j = 0; j < whole_columns; j += 4) {
      for (int64_t i = 0; i < whole_rows; i += 4) block(i, j);
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      to[j * to_stride + i] = from[i * from_stride + j];
    }
  }
}

}  // namespace
}  // namespace partition
