// Thin products that read and write a model's input as its caller has it, [batch, site, channel].
// The vector axis runs along a window, so only the few weights are laid out anew.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "groups.h"
#include "narrow.h"
#include "product.h"
#include "runs.h"
#include "tiles.h"
#include "transpose.h"

namespace partition {
namespace {

// A tile has that many features and examples.
constexpr int kTileFeatures = 4, kTileExamples = REGISTERS / 8;

// Consecutive values that a site reads: `length` from `x` on in an example, at step `k` of its sum.
struct Piece {
  int32_t site, k, length;
  int64_t x;
};

// Some consecutive sites, with a matrix [feature, depth] for each. Features are padded with zeros.
class Block {
 public:
  Block(const Shape& shape, const Table& table, Range inputs, int64_t first, int64_t end)
      : depth(table.taps * shape.channels), shape_(shape) {
    const int64_t most = Min(kFloats / (depth * Rows()), end - first);
    for (sites = {first, first}; sites.end < first + most && count + table.taps <= kPieces;) {
      const int32_t site = sites.end++ - first, channels = shape.channels;
      ForEachRun(RowOf(shape, table, first + site), inputs, inputs.end,
                 [&](int32_t tap, int64_t input, int32_t n) {
                   pieces[count++] = {site, tap * channels, n * channels, input * channels};
                 });
    }
    Zero(values_, Of(sites.end - first, 0));
  }

  float* Of(int64_t site, int64_t feature) { return values_ + (site * Rows() + feature) * depth; }

  void Read(const float* w) {
    for (int64_t s = sites.begin, f = shape_.features; s < sites.end; ++s) {
      Transpose(w + s * depth * f, f, Of(s - sites.begin, 0), depth, depth, f);
    }
  }

  void Write(float* dw) {
    for (int64_t s = sites.begin, f = shape_.features; s < sites.end; ++s) {
      Transpose(Of(s - sites.begin, 0), depth, dw + s * depth * f, f, f, depth);
    }
  }

  // Calls visit(piece, feature, Number<examples>, example). An example's values are then read or
  // written in one long sweep, beside those of only a few others.
  template <typename Visit>
  INLINE void ForEachTile(Visit visit) const {
    auto sweep = [&](auto examples, int64_t b) __attribute__((always_inline)) {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t f = 0; f < shape_.features; f += kTileFeatures) visit(pieces[i], f, examples, b);
      }
    };
    int64_t b = 0;
    for (; b + kTileExamples <= shape_.batch; b += kTileExamples) sweep(Number<kTileExamples>{}, b);
    for (; b < shape_.batch; ++b) sweep(Number<1>{}, b);
  }

  // A tile of dy in registers.
  template <int E>
  INLINE void Hold(const float* dy, const Piece& piece, int64_t f, int64_t b, float* held) const {
    dy += ((sites.begin + piece.site) * shape_.features + f) * shape_.batch + b;
    UNROLL for (int i = 0; i < kTileFeatures; ++i) {
      const bool real = f + i < shape_.features;
      UNROLL for (int e = 0; e < E; ++e) held[i * E + e] = real ? dy[i * shape_.batch + e] : 0;
    }
  }

  const int64_t depth;
  Range sites;

 private:
  static constexpr int64_t kFloats = 4 * kThin * kDirectDepth, kPieces = 2 * kDirectDepth;

  int64_t Rows() const { return (shape_.features + kTileFeatures - 1) & -kTileFeatures; }

  const Shape shape_;
  int64_t count = 0;
  Piece pieces[kPieces];
  alignas(64) float values_[kFloats];
};

// Calls visit(Number<W>, k) for vectors that cover `length` values.
template <int W = LANES, typename Visit>
INLINE void ForEachVector(int64_t length, Visit visit, int64_t k = 0) {
  for (; k + W <= length; k += W) visit(Number<W>{}, k);
  if constexpr (W > 1) {
    if (k < length) ForEachVector<(W > 4 ? 4 : 1)>(length, visit, k);
  }
}

// `ahead` leads to the same place in the next tile's examples.
template <int W, typename Value>
INLINE Vector<W> Given(const Value* x, float wrap, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const char*>(uintptr_t(x) + ahead * sizeof(Value)), 0, 2);
  const Vector<W> values = Widen<W>(x);
  if constexpr (sizeof(Value) == 1) return values < 0 ? values + wrap : values;
  return values;
}

// Calls visit(values, wrap). A byte counts as signed, and `wrap` is added to a negative one.
template <typename Visit>
INLINE void WithValues(const Direct& x, Visit visit) {
  if (x.type == Direct::kFloat) return visit(static_cast<const float*>(x.values), 0.f);
  visit(static_cast<const int8_t*>(x.values), x.type == Direct::kUnsigned ? 256.f : 0.f);
}

void DirectForward(const Shape& shape, const Table& table, const Direct& given, const float* w,
                   Bias bias, bool rectify, float* y, Range sites) {
  const int64_t features = shape.features, batch = shape.batch, row = shape.inputs * shape.channels;
  while (sites.begin < sites.end) {
    Block block(shape, table, {0, shape.inputs}, sites.begin, sites.end);
    block.Read(w);
    float *first = y + sites.begin * features * batch, *end = first;
    for (; sites.begin < block.sites.end; ++sites.begin) {
      for (int64_t f = 0; f < features; ++f) {
        const float value = bias.values[sites.begin * bias.stride + f];
        for (int64_t b = 0; b < batch; ++b) *end++ = value;
      }
    }
    WithValues(given, [&](auto* x, float wrap) {
      block.ForEachTile([&](Piece piece, int64_t f, auto examples, int64_t b) {
        constexpr int E = decltype(examples)::value, N = kTileFeatures * E;
        const float* own = block.Of(piece.site, f) + piece.k;
        Vector<LANES> sums[N] = {};
        float found[Max(N, LANES)], rest[N] = {};
        ForEachVector(piece.length, [&](auto lanes, int64_t k) __attribute__((always_inline)) {
          constexpr int W = decltype(lanes)::value;
          UNROLL for (int e = 0; e < E; ++e) {
            const Vector<W> values = Given<W>(x + (b + e) * row + piece.x + k, wrap, E * row);
            UNROLL for (int i = 0; i < kTileFeatures; ++i) {
              const Vector<W> weights = Load<W>(own + i * block.depth + k);
              if constexpr (W == LANES) sums[i * E + e] += values * weights;
              else rest[i * E + e] += Sum<W>(values * weights);
            }
          }
        });
        SumGroups<LANES, N>(sums);
        UNROLL for (int i = 0; i < N; i += LANES) Store<LANES>(found + i, sums[i / LANES]);
        float* to = first + (piece.site * features + f) * batch + b;
        UNROLL for (int i = 0; i < kTileFeatures; ++i) {
          if (f + i >= features) break;
          const Vector<E> sum = Load<E>(found + i * E) + Load<E>(rest + i * E);
          Store<E>(to + i * batch, Load<E>(to + i * batch) + sum);
        }
      });
    });
    for (; rectify && first < end; ++first) *first = *first < 0 ? 0 : *first;
  }
}

void DirectWeightGradient(const Shape& shape, const Table& table, const Direct& given,
                          const float* dy, float* dw, float* dbias, Range sites) {
  const int64_t features = shape.features, batch = shape.batch, row = shape.inputs * shape.channels;
  while (sites.begin < sites.end) {
    Block block(shape, table, {0, shape.inputs}, sites.begin, sites.end);
    for (int64_t i = sites.begin * features; i < block.sites.end * features; ++i) {
      dbias[i] = Total(dy + i * batch, batch);
    }
    WithValues(given, [&](auto* x, float wrap) {
      block.ForEachTile([&](Piece piece, int64_t f, auto examples, int64_t b) {
        constexpr int E = decltype(examples)::value;
        float held[kTileFeatures * E], *own = block.Of(piece.site, f) + piece.k;
        block.Hold<E>(dy, piece, f, b, held);
        ForEachVector(piece.length, [&](auto lanes, int64_t k) __attribute__((always_inline)) {
          constexpr int W = decltype(lanes)::value;
          Vector<W> values[E];
          UNROLL for (int e = 0; e < E; ++e) {
            values[e] = Given<W>(x + (b + e) * row + piece.x + k, wrap, E * row);
          }
          UNROLL for (int i = 0; i < kTileFeatures; ++i) {
            Vector<W> sum = Load<W>(own + i * block.depth + k);
            UNROLL for (int e = 0; e < E; ++e) sum += held[i * E + e] * values[e];
            Store<W>(own + i * block.depth + k, sum);
          }
        });
      });
    });
    block.Write(dw);
    sites.begin = block.sites.end;
  }
}

// Each value is added up in the order of its readers, whatever the range.
void DirectInputGradient(const Shape& shape, const Table& table, const ReadRanges& read,
                         const float* w, const float* dy, float* dx) {
  const int64_t channels = shape.channels, row = shape.inputs * channels;
  int64_t zeroed = read.inputs.begin;
  auto clear = [&](int64_t from, int64_t to, int64_t b, int64_t count) {
    for (; count--; ++b) Zero(dx + b * row + from * channels, dx + b * row + to * channels);
  };
  for (Range sites = read.sites; sites.begin < sites.end;) {
    Block block(shape, table, read.inputs, sites.begin, sites.end);
    block.Read(w);
    int64_t reach = zeroed, cleared = 0;  // in sites, and in examples
    for (; sites.begin < block.sites.end; ++sites.begin) {
      reach = Max(reach, Min(read.of[sites.begin].end, read.inputs.end));
    }
    block.ForEachTile([&](Piece piece, int64_t f, auto examples, int64_t b) {
      constexpr int E = decltype(examples)::value;
      if (b == cleared) clear(zeroed, reach, b, E), cleared += E;
      float held[kTileFeatures * E];
      const float* own = block.Of(piece.site, f) + piece.k;
      block.Hold<E>(dy, piece, f, b, held);
      ForEachVector(piece.length, [&](auto lanes, int64_t k) __attribute__((always_inline)) {
        constexpr int W = decltype(lanes)::value;
        UNROLL for (int e = 0; e < E; ++e) {
          float* to = dx + (b + e) * row + piece.x + k;
          Vector<W> sum = Given<W>(to, 0, E * row);
          UNROLL for (int i = 0; i < kTileFeatures; ++i) {
            sum += held[i * E + e] * Load<W>(own + i * block.depth + k);
          }
          Store<W>(to, sum);
        }
      });
    });
    clear(zeroed, reach, cleared, shape.batch - cleared);
    zeroed = reach;
  }
  clear(zeroed, read.inputs.end, 0, shape.batch);
}

}  // namespace
}  // namespace partition
