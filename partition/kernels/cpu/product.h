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
  int64_t sites, taps, inputs, channels, features, batch;
};

struct Range {
  int64_t begin, end;
};

// `scratch` holds features * batch floats, and belongs to the calling thread.
struct Product {
  // Writes y for the output sites in `sites`.
  void (*forward)(const Shape&, const int32_t* table, const float* x, const float* w,
                  const float* bias, float* y, Range sites, float* scratch);
  // Writes dx for the input sites in `inputs`. `reach[s]` encloses all that site s reads.
  void (*input_gradient)(const Shape&, const int32_t* table, const Range* reach, const float* w,
                         const float* dy, float* dx, Range inputs, float* scratch);
  // Writes dw and dbias for the output sites in `sites`.
  void (*weight_gradient)(const Shape&, const int32_t* table, const float* x, const float* dy,
                          float* dw, float* dbias, Range sites, float* scratch);
};

// The builds that this processor can run, fastest first. Both give null past the last.
const Product* ProductAt(int index);
const char* ProductName(int index);

}  // namespace partition
