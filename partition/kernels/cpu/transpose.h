// A transposition in blocks of 4 by 4, which every instruction set does in registers.
#pragma once

#include <cstdint>

namespace partition {

// to[j, i] = from[i, j]. Static, because it is compiled for several instruction sets.
static inline void Transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                             int64_t rows, int64_t columns) {
  typedef float Four __attribute__((vector_size(16)));
  int64_t i = 0;
  for (; i + 4 <= rows; i += 4) {
    int64_t j = 0;
    for (; j + 4 <= columns; j += 4) {
      Four in[4];
      for (int k = 0; k < 4; ++k) __builtin_memcpy(&in[k], from + (i + k) * from_stride + j, 16);
      for (int k = 0; k < 4; ++k) {
        const Four out = {in[0][k], in[1][k], in[2][k], in[3][k]};
        __builtin_memcpy(to + (j + k) * to_stride + i, &out, 16);
      }
    }
    for (; j < columns; ++j) {
      for (int k = 0; k < 4; ++k) to[j * to_stride + i + k] = from[(i + k) * from_stride + j];
    }
  }
  for (; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
  }
}

}  // namespace partition
