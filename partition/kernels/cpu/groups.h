// Matrix products whose results are at most one vector wide. A vector then holds G steps of the
// summed axis for each of a few columns, so that all lanes work and each load of a serves twice.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#ifdef __AVX__
#include <immintrin.h>
#endif

#include <utility>

#include "tiles.h"
#include "transpose.h"

namespace partition {
namespace {

// G floats, again and again.
template <int G>
INLINE Vector<LANES> Repeat(const float* from) {
  if constexpr (G == LANES) return Load<LANES>(from);
  if constexpr (G == 2) {
    typedef int64_t Pair __attribute__((aligned(4), may_alias));
    typedef int64_t Pairs __attribute__((vector_size(4 * LANES)));
    return Vector<LANES>(Pairs{} + *reinterpret_cast<const Pair*>(from));
  }
  // GCC would load these and then shuffle them.
#if defined(__AVX512F__) && LANES == 16
  if constexpr (G == 4) return _mm512_maskz_broadcast_f32x4(-1, Load<4>(from));
  if constexpr (G == 8) return Vector<16>(_mm512_maskz_broadcast_f64x4(-1, __m256d(Load<8>(from))));
#elif defined(__AVX__) && LANES == 8
  if constexpr (G == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#endif
  Vector<LANES> lanes = {};
  UNROLL for (int i = 0; i < LANES; ++i) lanes[i] = from[i % G];
  return lanes;
}

// The sums of neighbouring lanes, those of `a` first.
template <int... I>
INLINE Vector<LANES> Halve(Vector<LANES> a, Vector<LANES> b, std::integer_sequence<int, I...>) {
  return SHUFFLE(a, b, (2 * I)...) + SHUFFLE(a, b, (2 * I + 1)...);
}

// Sums each G lanes of `Count` vectors, into the first of them.
template <int G, int Count>
INLINE void SumGroups(Vector<LANES>* sums) {
  if constexpr (G > 1) {
    UNROLL for (int i = 0; i < Count; i += 2) {
      sums[i / 2] =
          Halve(sums[i], sums[Min(i + 1, Count - 1)], std::make_integer_sequence<int, LANES>{});
    }
    SumGroups<G / 2, (Count + 1) / 2>(sums);
  }
}

// V vectors of N columns each. The last vector and the last group overlap the ones before.
template <int G, int V>
struct Groups {
  static constexpr int N = LANES / G;

  // From b[columns, depth], into less than four times its size.
  static void Pack(const float* b, int64_t columns, int64_t depth, float* to) {
    for (int64_t k = 0; k < depth; k += G, to += V * LANES) {
      UNROLL for (int n = 0; n < V * N; ++n) {
        const int64_t column = n < N ? n : columns - V * N + n;
        Store<G>(to + n * G, Load<G>(b + column * depth + Min(k, depth - G)));
      }
    }
  }

  // c[m, n] (+)= a[m, :] . b[n, :], where the only span has the packed b.
  template <bool Add, int M = REGISTERS == 16 && G == 2 ? 6 : REGISTERS / 4>
  static void Multiply(const Operands& operands, int64_t rows, int64_t m = 0) {
    const Operands op = operands;  // a copy, which no store to c can alias
    for (; m + M <= rows; m += M) {
      Tile<Add, M>(op.spans->a + m * op.stride, op.spans->b, op.stride, op.columns,
                   op.c + m * op.columns);
    }
    if constexpr (M > 1) {
      if (m < rows) Multiply<Add, M == 6 ? 4 : M / 2>(op, rows, m);
    }
  }

  template <bool Add, int M>
  static INLINE void Tile(const float* a, const float* b, int64_t depth, int64_t columns,
                          float* c) {
    Vector<LANES> sums[M * V] = {};
    auto step = [&](int64_t k, auto mask) __attribute__((always_inline)) {
      PrefetchAfter<M * G>(a + M * k);
      Vector<LANES> vectors[V];
      UNROLL for (int j = 0; j < V; ++j) vectors[j] = mask(Load<LANES>(b + j * LANES));
      UNROLL for (int i = 0; i < M; ++i) {
        const Vector<LANES> row = mask(Repeat<G>(a + i * depth + k));
        UNROLL for (int j = 0; j < V; ++j) sums[i * V + j] += row * vectors[j];
      }
    };
    int64_t k = 0;
    for (; k + G <= depth; k += G, b += V * LANES) step(k, [](auto all) { return all; });
    if (k < depth) {
      const auto done = Repeat<G>(kNumbers) < float(k + G - depth);
      step(depth - G, [&](auto some) { return done ? Vector<LANES>{} : some; });
    }
    SumGroups<G, M * V>(sums);
    constexpr int kFloats = M * V * N, W = Min(kFloats, LANES);
    PrefetchAfter<kFloats>(c);
    float found[Max(kFloats, LANES)];
    UNROLL for (int i = 0; i < kFloats; i += W) Store<LANES>(found + i, sums[i / W]);
    if (columns == V * N) {
      UNROLL for (int i = 0; i < kFloats; i += W) {
        Store<W>(c + i, Add ? Load<W>(c + i) + Load<W>(found + i) : Load<W>(found + i));
      }
      return;
    }
    UNROLL for (int i = 0; i < M; ++i, c += columns) {
      Vector<N> row[V];
      UNROLL for (int j = 0; j < V; ++j) {
        row[j] = Load<N>(found + (i * V + j) * N);
        if (Add) row[j] += Load<N>(c + j * (columns - N));
      }
      UNROLL for (int j = 0; j < V; ++j) Store<N>(c + j * (columns - N), row[j]);
    }
  }
};

struct Grouping {
  void (*pack)(const float* b, int64_t columns, int64_t depth, float* to);
  void (*multiply[2])(const Operands&, int64_t rows, int64_t m);  // to set, and to add
};

template <int G, int V>
constexpr Grouping kGrouping = {
    Groups<G, V>::Pack,
    {Groups<G, V>::template Multiply<false>, Groups<G, V>::template Multiply<true>}};

// Null where the result is too wide, or the sums are too short to repay adding up the lanes.
template <int G = LANES>
INLINE const Grouping* GroupingFor(int64_t columns, int64_t depth) {
  if (columns == 1) return depth >= LANES ? &kGrouping<LANES, 1> : nullptr;
  if (columns * G <= 2 * LANES) return depth >= G ? &kGrouping<G, 2> : nullptr;
  if constexpr (G > 2) return GroupingFor<G / 2>(columns, depth);
  return nullptr;
}

}  // namespace
}  // namespace partition
