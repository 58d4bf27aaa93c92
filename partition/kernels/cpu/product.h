// The local product and its gradients, for one thread's share of the work.
//
//   y[s, f, b] = bias[s, f] + sum over t, c of w[s, t, c, f] * x[table[s, t], c, b]
//
// A table entry outside [0, inputs) is a tap that reads nothing, so no table can reach out of
// bounds.
#pragma once

#include <cstdint>

namespace partition {

struct Shape {
  int64_t sites, inputs, channels, features, batch;
};

struct Range {
  int64_t begin, end;
};

// The input site of each connection, in a row for each output site. Each connection has a matrix
// [channels, features] of w, or if the weights are `shared`, each position in a row has.
struct Table {
  const int32_t* entries;
  const int32_t* starts;  // of the rows and of their end; null if all rows have `taps` entries
  int64_t taps;
  bool shared;
};

// The same connections, in a row for each input site.
struct Readers {
  const int32_t* starts;
  const int32_t* connections;  // the number of each, which says where its weights are
  const int32_t* targets;      // the output site of each
  int64_t count;               // of connections
};

// Some consecutive sites of x, as [site, channel, batch]. A tap outside them reads nothing.
struct Inputs {
  Range held;
  int64_t split;  // the first site that lies in the halo
  const float *part, *halo;
};

// Where a table's rows read. `of[s]` encloses all that site s reads, and no site outside `sites`
// reads any of `inputs`.
struct ReadRanges {
  const Range* of;
  Range sites, inputs;
};

// A site is `width` floats.
struct Pool {
  const int32_t* table;
  Inputs x;  // a sum's gradient needs only their range
  int64_t taps, width;
  bool largest;  // the maximum, or else the sum
};

// Values that pass along connections, which are in a row for each site that sums them.
struct Passing {
  const int32_t* starts;     // of the rows and of their end
  const int32_t* read;       // the site that each connection reads; null for its own number
  const int32_t* weight_of;  // the number of each one's weights; likewise
  int64_t count;             // of connections
  Inputs x;
  int64_t width;  // of a site: its features times the batch
  const float* w;
  int64_t heads, examples;  // a connection's weights are [heads, 1 or batch]
  int64_t weights;          // from one connection's to the next's; 0 if they all have the same
};

constexpr int kThin = 8;  // the most features of a thin product

constexpr int64_t kDirectDepth = 256;  // the most values under a window that is read directly

// A model's input, as [batch, site, channel].
struct Direct {
  const void* values;
  enum { kFloat, kSigned, kUnsigned } type;  // the last two are bytes
};

struct Bias {
  const float* values;
  int64_t stride;  // from one site's to the next's; 0 if they all have the same
};

// A product with one kernel [tap, depth, column] for all sites, of fewer than kSharedRows examples.
struct Shared {
  const int32_t* table;
  Inputs x;  // all of it, as [site, depth, batch]
  int64_t taps, depth, columns, batch;
  const float* zeros;  // as many as a site of x has, and a panel's row
};

constexpr int64_t kSharedRows = 96;   // the sites times examples that it takes at a time
constexpr int64_t kWidestPanel = 64;  // to which its packed kernel's columns may be padded

struct RowNorm {
  const float *x, *scale;
  int64_t width;
  float epsilon;
};

// The sites that a linear layer takes at a time. Their scratch is their inputs and results.
static constexpr int64_t LinearSites(int64_t batch) { return batch > 0 && batch < 48 ? 48 / batch : 1; }

// The forward pass sums in chunks that stay in the first-level cache while each tile reads them.
static constexpr int64_t ChunkRows(const Shape& shape) {
  const int64_t rows = 6144 / (shape.features + shape.batch + !shape.batch);
  return rows > 32 ? rows : 32;
}

// For one site's cotangent, transposed and then packed, or for its result and a chunk of weights.
static constexpr int64_t ScratchFloats(const Shape& shape) {
  return (5 * shape.batch + ChunkRows(shape)) * shape.features;
}

// `scratch` holds ScratchFloats, and belongs to the calling thread.
struct Product {
  // Writes y for the output sites in `sites`, with zero for what is negative if it must `rectify`.
  // There is one for weights in each of float32, bfloat16 and int8.
  void (*forward[3])(const Shape&, const Table&, const Inputs& x, const void* w, Bias,
                     bool rectify, float* y, Range sites, float* scratch);
  // Writes dx for those input sites, the first of them at `dx`.
  void (*input_gradient)(const Shape&, const Table&, const ReadRanges&, const float* w,
                         const float* dy, float* dx, float* scratch);
  // The same for a graph, where a site's range may be the whole input.
  void (*ragged_input_gradient)(const Shape&, const Readers&, const float* w, const float* dy,
                                float* dx, Range inputs);
  // Writes dw and dbias for the output sites in `sites`. To a shared dw it adds, and it then
  // leaves dbias alone.
  void (*weight_gradient)(const Shape&, const Table&, const Inputs& x, const float* dy, float* dw,
                          float* dbias, Range sites, float* scratch);
  // The same three for an input that is read directly. Its dx is all of it, not the range alone.
  void (*direct_forward)(const Shape&, const Table&, const Direct&, const float* w, Bias,
                         bool rectify, float* y, Range sites);
  void (*direct_input_gradient)(const Shape&, const Table&, const ReadRanges&, const float* w,
                                const float* dy, float* dx);
  void (*direct_weight_gradient)(const Shape&, const Table&, const Direct&, const float* dy,
                                 float* dw, float* dbias, Range sites);
  // Lays out a shared kernel for the product, or its transpose for the input's gradient.
  void (*shared_pack)(const Shared&, const float* w, bool transposed, float* packed);
  // Writes those sites, the first of them at `y`. The bias may be null.
  void (*shared_product)(const Shared&, const float* packed, Bias, bool rectify, float* y, Range sites);
  // Adds to those taps of dw.
  void (*shared_gradient)(const Shared&, const float* dy, float* dw, Range sites, Range taps);
  // Writes y for the output sites in `sites`.
  void (*pool)(const Pool&, float* y, Range sites);
  // Writes dx for those input sites, the first of them at `dx`.
  void (*pool_gradient)(const Pool&, const ReadRanges&, const float* dy, float* dx);
  // to[j, i] = from[i, j]
  void (*transpose)(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                    int64_t rows, int64_t columns);
  // Writes each row's weighted sum of what it reads, the first of them at `y`.
  void (*graph_sums)(const Passing&, Range rows, float* y);
  // Writes the gradient of those rows' weights.
  void (*graph_dots)(const Passing&, Range rows, const float* dy, float* dw);
  // Writes what each of those connections reads.
  void (*graph_gather)(const Passing&, Range connections, float* y);
  // Write each row's largest connection, and the softmax of its connections.
  void (*graph_largest)(const int32_t* starts, int64_t width, const float* e, Range rows, float* y);
  void (*graph_softmax)(const int32_t* starts, int64_t width, const float* e, Range rows, float* y);
  // y[s, f, b] = bias[f] + sum over c of w[c, f] * x[s, c, b], where the bias may be null.
  void (*linear)(const Shape&, const float* x, const float* w, const float* bias, bool rectify,
                 float* y, Range sites, float* scratch);
  // Adds to dw and dbias.
  void (*linear_gradient)(const Shape&, const float* x, const float* dy, float* dw, float* dbias,
                          Range sites, float* scratch);
  // Writes those rows of y.
  void (*row_norm)(const RowNorm&, const float* bias, float* y, Range rows);
  // Writes those rows of dx, and adds to the gradients of the scale and the bias, end to end.
  void (*row_norm_gradient)(const RowNorm&, const float* dy, float* dx, float* sums, Range rows);
  // Does that many multiply-adds, all in registers, to measure the processor's peak.
  float (*spin)(int64_t multiply_adds);
  int64_t lanes;  // the floats in a vector
};

// The builds that this processor can run, fastest first. It gives null past the last.
const Product* ProductAt(int index);

}  // namespace partition
