// Weights in int8 or bfloat16, which are widened in registers or a chunk at a time.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "product.h"
#include "tiles.h"

namespace partition {
namespace {

template <int W>
INLINE Vector<W> Widen(const float* from) {
  return Load<W>(from);
}

template <int W>
struct Integers {
  typedef int32_t Words __attribute__((vector_size(4 * W)));
  typedef uint32_t Bits __attribute__((vector_size(4 * W)));
  typedef float Floats __attribute__((vector_size(4 * W)));
};

// `Stored` is int8_t, or uint16_t for the bits of a bfloat16.
template <int W, typename Stored>
INLINE Vector<W> Widen(const Stored* from) {
  constexpr bool kWhole = sizeof(Stored) == 1;
  using Words = typename Integers<W>::Words;
  using Bits = typename Integers<W>::Bits;
  using Floats = typename Integers<W>::Floats;
  Words words = {};
  // GCC would extend half a vector at a time.
  if constexpr (false) {
#if defined(__AVX512F__) && LANES == 16
  } else if constexpr (W == 16 && kWhole) {
    words = Words(_mm512_maskz_cvtepi8_epi32(-1, _mm_loadu_si128((const __m128i_u*)from)));
  } else if constexpr (W == 16) {
    words = Words(_mm512_maskz_cvtepu16_epi32(-1, _mm256_loadu_si256((const __m256i_u*)from)));
#endif
#ifdef __AVX2__
  } else if constexpr (W == 8 && kWhole) {
    words = Words(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i_u*)from)));
  } else if constexpr (W == 8) {
    words = Words(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u*)from)));
#endif
  } else {
    UNROLL for (int i = 0; i < W; ++i) words[i] = from[i];
  }
  const Floats wide = kWhole ? __builtin_convertvector(words, Floats) : Floats(Bits(words) << 16);
  if constexpr (W == 1) {
    return wide[0];
  } else {
    return wide;
  }
}

// The weights as floats: where they lie, or else in `room`, which is then that much smaller.
INLINE const float* AsFloats(const float* from, int64_t, float*&) { return from; }

template <typename Stored>
INLINE const float* AsFloats(const Stored* from, int64_t count, float*& room) {
  float* to = room;
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) Store<LANES>(to + i, Widen<LANES>(from + i));
  for (; i < count; ++i) to[i] = Widen<1>(from + i);
  room += count;
  return to;
}

// One example's product, which reads each weight once. runs(add) calls add(w, x, depth) for each
// stretch of the summed axis, where w is [depth, features].
template <typename Stored, typename Runs>
INLINE void Stream(Runs runs, int64_t features, const float* bias, float* y) {
  ForEachTile(features, [&](auto vectors, auto lanes, int64_t column) {
    constexpr int V = decltype(vectors)::value, W = decltype(lanes)::value;
    constexpr int kChains = 8 / V, kLineBytes = 64, kAheadBytes = 2048;
    Vector<W> sums[kChains][V] = {};
    runs([&](const Stored* w, const float* x, int64_t depth) __attribute__((always_inline)) {
      auto step = [&](Vector<W>* own) __attribute__((always_inline)) {
        UNROLL for (int j = 0; j < V; ++j) own[j] += *x * Widen<W>(w + column + j * W);
        w += features, ++x;
      };
      for (; depth >= kChains; depth -= kChains) {
        const char* ahead = reinterpret_cast<const char*>(w + column) + kAheadBytes;
        UNROLL for (unsigned i = 0; i < 8 * W * sizeof(Stored); i += kLineBytes) {
          __builtin_prefetch(ahead + i);
        }
        UNROLL for (int i = 0; i < kChains; ++i) step(sums[i]);
      }
      for (; depth > 0; --depth) step(sums[0]);
    });
    UNROLL for (int j = 0; j < V; ++j) {
      UNROLL for (int i = 1; i < kChains; ++i) sums[0][j] += sums[i][j];
      Store<W>(y + column + j * W, sums[0][j] + Load<W>(bias + column + j * W));
    }
  });
}

}  // namespace
}  // namespace partition
