// Products with up to kThin features, whose sums over those are too short for a tile.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "runs.h"
#include "tiles.h"

namespace partition {
namespace {

// Calls visit(Number<features>).
template <int F = kThin, typename Visit>
INLINE void WithFeatures(int64_t features, Visit visit) {
  if (features == F) return visit(Number<F>{});
  if constexpr (F > 1) WithFeatures<F - 1>(features, visit);
}

// dx[row, :] += w[row, :] times dy, which stays in registers while the rows pass by.
template <int F, int V>
INLINE void AddRows(const float* w, const float* dy, float* dx, int64_t rows, int64_t batch) {
  Vector<LANES> held[F][V];
  UNROLL for (int f = 0; f < F; ++f) {
    UNROLL for (int j = 0; j < V; ++j) held[f][j] = Load<LANES>(dy + f * batch + j * LANES);
  }
  for (; rows > 0; --rows, w += F, dx += batch) {
    __builtin_prefetch(w + kAhead);
    UNROLL for (int j = 0; j < V; ++j) {
      Vector<LANES> sum = Load<LANES>(dx + j * LANES);
      UNROLL for (int f = 0; f < F; ++f) sum += w[f] * held[f][j];
      Store<LANES>(dx + j * LANES, sum);
    }
  }
}

// For a batch of whole pairs of vectors. Neighbouring sites take a few taps each in turn, so that
// their dx stays in the first-level cache. Their groups do not depend on the range.
void HeldInputGradient(const Shape& shape, const Table& table, const ReadRanges& read,
                       const float* w, const float* dy, float* dx) {
  constexpr int64_t kSites = 8, kFloats = 4096;
  const Range inputs = read.inputs;
  const int64_t channels = shape.channels, batch = shape.batch, width = channels * batch;
  const int64_t step = Max(1, kFloats / Max(1, width));
  int64_t zeroed = 0;
  WithFeatures(shape.features, [&](auto features) {
    constexpr int F = decltype(features)::value, V = 2 * F + 4 <= REGISTERS ? 2 : 1;
    for (int64_t first = read.sites.begin & -kSites; first < read.sites.end; first += kSites) {
      for (int64_t t = 0; t < table.taps; t += step) {
        for (int64_t s = first; s < Min(first + kSites, shape.sites); ++s) {
          const Row all = RowOf(shape, table, s);
          const Row some{all.taps + t, Min(step, all.count - t), all.weights + t * channels * F};
          ForEachRun(some, inputs, inputs.end, [&](int64_t tap, int64_t site, int64_t n) {
            const int64_t input = site - inputs.begin;
            Zero(dx + zeroed * width, dx + (input + n) * width);
            zeroed = Max(zeroed, input + n);
            for (int64_t b = 0; b < batch; b += V * LANES) {
              AddRows<F, V>(w + some.weights + tap * channels * F, dy + s * F * batch + b,
                            dx + input * width + b, n * channels, batch);
            }
          });
        }
      }
    }
  });
  Zero(dx + zeroed * width, dx + (inputs.end - inputs.begin) * width);
}

}  // namespace
}  // namespace partition
