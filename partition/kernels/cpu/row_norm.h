// A layer norm of each row by itself. Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "tiles.h"

namespace partition {
namespace {

// The mean of term(W, column) over a row.
template <typename Term>
INLINE float Mean(int64_t width, Term term) {
  Vector<LANES> sums = {};
  int64_t at = 0;
  for (; at + LANES <= width; at += LANES) sums += term(Number<LANES>{}, at);
  float sum = Sum<LANES>(sums);
  for (; at < width; ++at) sum += term(Number<1>{}, at);
  return sum / width;
}

#define AT(row) Load<decltype(lanes)::value>(row + at)

struct Moments {
  float mean, inverse;

  INLINE Moments(const RowNorm& norm, const float* x) {
    mean = Mean(norm.width, [&](auto lanes, int64_t at) { return AT(x); });
    const auto square = [&](auto lanes, int64_t at) { return (AT(x) - mean) * (AT(x) - mean); };
    inverse = 1 / __builtin_sqrtf(Mean(norm.width, square) + norm.epsilon);
  }
};

void RowNormForward(const RowNorm& given, const float* bias, float* y, Range rows) {
  const RowNorm norm = given;
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const float* x = norm.x + r * norm.width;
    const Moments own(norm, x);
    ForEachTile<1>(norm.width, [&](auto, auto lanes, int64_t at) {
      const auto value = (AT(x) - own.mean) * own.inverse * AT(norm.scale) + AT(bias);
      Store<decltype(lanes)::value>(y + r * norm.width + at, value);
    });
  }
}

void RowNormGradient(const RowNorm& given, const float* dy, float* dx, float* sums, Range rows) {
  const RowNorm norm = given;
  float *dscale = sums, *dbias = sums + norm.width;
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    const float *x = norm.x + r * norm.width, *g = dy + r * norm.width;
    const Moments own(norm, x);
    const auto unit = [&](auto lanes, int64_t at) { return (AT(x) - own.mean) * own.inverse; };
    // Stored, so that it is rounded once: fused into a subtraction, it would not cancel its mean.
    float* out = dx + r * norm.width;
    for (int64_t at = 0; at < norm.width; ++at) out[at] = g[at] * norm.scale[at];
    const auto scaled = [&](auto lanes, int64_t at) { return AT(out); };
    const float mean = Mean(norm.width, scaled);
    const float along = Mean(norm.width, [&](auto w, int64_t at) { return scaled(w, at) * unit(w, at); });
    ForEachTile<1>(norm.width, [&](auto, auto lanes, int64_t at) {
      constexpr int W = decltype(lanes)::value;
      const Vector<W> u = unit(lanes, at), back = AT(g);
      Store<W>(out + at, (scaled(lanes, at) - mean - u * along) * own.inverse);
      Store<W>(dscale + at, AT(dscale) + back * u);
      Store<W>(dbias + at, AT(dbias) + back);
    });
  }
}

#undef AT

}  // namespace
}  // namespace partition
