// Lanes that work together on one row of a result.
//
// Neighbouring lanes take neighbouring values of a row, so their loads are one. Where rows are
// narrow, the other lanes of a warp share out a row's connections, and then add up their results.
// Each result is stored once, so there are no atomics, and the order of every sum is fixed.
#pragma once

#include <device.cuh>

using Index = long long;

// A team is `columns` times `ways` lanes of one warp. Both are powers of two.
struct Seat {
  int row, column, way, columns, ways;
  int begin, end;  // of the row's connections; none for a lane that has no work
  bool busy;

  INLINE Seat(const int* starts, int rows, int width, int columns, int ways, int threads)
      : columns(columns), ways(ways) {
    const Index team = (Index(Block()) * threads + Thread()) / (columns * ways);
    const int pieces = (width + columns - 1) / columns;
    row = team / pieces, way = Thread() / columns % ways;
    column = team % pieces * columns + Thread() % columns;
    busy = team / pieces < rows && column < width;
    begin = busy ? starts[row] : 0, end = busy ? starts[row + 1] : 0;
  }
};

// A NaN is the largest, as it is in XLA.
INLINE float Larger(float a, float b) { return a > b || a != a ? a : b; }

// Over the lanes that lie `first`, twice that, and so on below `last` apart. Every lane calls it.
INLINE float Together(float value, int first, int last, bool largest) {
  for (int apart = first; apart < last; apart *= 2) {
    const float other = Shuffle(value, (Thread() ^ apart) % 32);
    value = largest ? Larger(value, other) : value + other;
  }
  return value;
}

INLINE const float* RowOf(const float* part, const float* halo, int split, int site, int width) {
  return site < split ? part + Index(site) * width : halo + Index(site - split) * width;
}
