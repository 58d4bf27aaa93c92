// The kernels that pass values along a graph's connections. A row is [feature, batch].
#include <teams.cuh>

// y[row] = Σ over its connections k of w[weight_of[k]] x[read[k]]. `tables` says how many of those
// two are given; a missing one is k. A connection has `weights` of w, [head, 1 or batch], or none.
extern "C" __global__ void graph_sums(const int* starts, const int* read, const int* weight_of,
                                      const float* part, const float* halo, const float* w,
                                      float* y, float* y_halo, int threads, int rows, int width,
                                      int columns, int ways, int split, int y_split, int tables,
                                      int weights, int examples) {
  const Seat seat(starts, rows, width, columns, ways, threads);
  const int own = weights ? seat.column / (width / (weights / examples)) * examples : 0;
  const float* factors = w + own + seat.column % examples;
  float sum = 0;
#pragma unroll 4
  for (int k = seat.begin + seat.way; k < seat.end; k += ways) {
    const float x = Load(RowOf(part, halo, split, tables ? read[k] : k, width) + seat.column, true);
    sum += weights ? x * Load(factors + Index(tables > 1 ? weight_of[k] : k) * weights, true) : x;
  }
  sum = Together(sum, columns, columns * ways, false);
  if (seat.busy && seat.way == 0) {
    Store(const_cast<float*>(RowOf(y, y_halo, y_split, seat.row, width)) + seat.column, sum, true);
  }
}

// The gradient of those weights. `lanes` share the values that one weight scales.
extern "C" __global__ void graph_dots(const int* sources, const int* targets, const float* part,
                                      const float* halo, const float* dy, float* dw, int threads,
                                      int count, int width, int lanes, int split, int weights,
                                      int examples) {
  const Index at = (Index(Block()) * threads + Thread()) / lanes, k = at / weights;
  const int own = at % weights, group = width / (weights / examples);
  float sum = 0;
  if (k < count && sources[k] >= 0) {
    const int first = own / examples * group + own % examples;
    const float* x = RowOf(part, halo, split, sources[k], width) + first;
    const float* y = dy + Index(targets[k]) * width + first;
#pragma unroll 4
    for (int i = Thread() % lanes * examples; i < group; i += lanes * examples) {
      sum += Load(x + i, true) * Load(y + i, true);
    }
  }
  sum = Together(sum, 1, lanes, false);
  if (k < count && Thread() % lanes == 0) Store(dw + at, sum, true);
}

extern "C" __global__ void graph_gather(const int* read, const float* part, const float* halo,
                                        float* y, int threads, int count, int width, int split) {
  const Index at = Index(Block()) * threads + Thread(), k = at / width;
  if (k >= count) return;
  const int site = read[k];
  Store(y + at, site < 0 ? 0 : Load(RowOf(part, halo, split, site, width) + at % width, true), true);
}

// Each row's largest connection, or the softmax of its connections, with zeros past the last row's.
extern "C" __global__ void graph_reduce(const int* starts, const float* e, float* y, int threads,
                                        int rows, int width, int columns, int ways, int count,
                                        int softmax, int blocks) {
  const Seat seat(starts, rows, width, columns, ways, threads);
  const Index first = Index(seat.begin + seat.way) * width + seat.column;
  const Index end = Index(seat.end) * width, step = Index(ways) * width;
  float largest = seat.begin < seat.end ? Load(e + Index(seat.begin) * width + seat.column, true) : 0;
  for (Index at = first; at < end; at += step) largest = Larger(largest, Load(e + at, true));
  largest = Together(largest, columns, columns * ways, true);
  if (!softmax) {
    if (seat.busy && seat.way == 0) Store(y + Index(seat.row) * width + seat.column, largest, true);
    return;
  }
  float sum = 0;
  for (Index at = first; at < end; at += step) sum += expf(Load(e + at, true) - largest);
  sum = Together(sum, columns, columns * ways, false);
  for (Index at = first; at < end; at += step) {
    Store(y + at, expf(Load(e + at, true) - largest) / sum, true);
  }
  for (Index at = Index(starts[rows]) * width + Index(Block()) * threads + Thread();
       at < Index(count) * width; at += Index(blocks) * threads) {
    Store(y + at, 0, true);
  }
}
