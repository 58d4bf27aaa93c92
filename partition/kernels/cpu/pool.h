// Pooling and its gradient, for one thread's share of the work. A site is `width` floats.
// These are bound by memory, so one build serves every instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "product.h"

namespace partition {

struct Pool {
  const int32_t* table;
  const float* x;
  int64_t sites, taps, inputs, width;
  bool largest;  // the maximum, or else the sum

  // Writes y for the output sites in `range`.
  void Forward(float* y, Range range) const {
    for (int64_t s = range.begin; s < range.end; ++s) Reduce(s, {0, width}, y + s * width);
  }

  // Writes dx for the floats in `range` of every input site, so that threads share none.
  void Gradient(const float* dy, float* dx, Range range) const {
    for (int64_t i = 0; i < inputs; ++i) {
      std::fill(dx + i * width + range.begin, dx + i * width + range.end, 0.0f);
    }
    constexpr int64_t kChunk = 1024;
    float best[kChunk], unclaimed[kChunk];
    for (int64_t s = 0; s < sites; ++s) {
      for (int64_t begin = range.begin; begin < range.end; begin += kChunk) {
        const int64_t count = std::min(kChunk, range.end - begin);
        std::copy_n(dy + s * width + begin, count, unclaimed);
        if (largest) Reduce(s, {begin, begin + count}, best);
        ForEachTap(s, [&](int64_t offset) {
          const float* in = x + offset + begin;
          float* out = dx + offset + begin;
          if (!largest) {
            for (int64_t i = 0; i < count; ++i) out[i] += unclaimed[i];
            return;
          }
          for (int64_t i = 0; i < count; ++i) {
            const bool wins = (in[i] == best[i]) | (in[i] != in[i]);
            const float share = unclaimed[i];
            out[i] += wins ? share : 0.0f;
            unclaimed[i] = wins ? 0.0f : share;
          }
        });
      }
    }
  }

  template <typename Visit>
  void ForEachTap(int64_t site, Visit visit) const {
    for (int64_t t = 0; t < taps; ++t) {
      const int64_t input = table[site * taps + t];
      if (input >= 0 && input < inputs) visit(input * width);
    }
  }

  void Reduce(int64_t site, Range range, float* out) const {
    const int64_t count = range.end - range.begin;
    std::fill_n(out, count, largest ? -std::numeric_limits<float>::infinity() : 0.0f);
    ForEachTap(site, [&](int64_t offset) {
      const float* in = x + offset + range.begin;
      if (largest) {  // a NaN wins, as it does in XLA
        for (int64_t i = 0; i < count; ++i)
          out[i] = (in[i] > out[i]) | (in[i] != in[i]) ? in[i] : out[i];
      } else {
        for (int64_t i = 0; i < count; ++i) out[i] += in[i];
      }
    });
  }
};

}  // namespace partition
