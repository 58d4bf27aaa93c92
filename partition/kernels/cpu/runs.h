// Walks the rows of a table, by runs of taps that read consecutive input sites.
// Compiled once for each instruction set, as tiles.h is.
#pragma once

#include "product.h"
#include "tiles.h"

namespace partition {
namespace {

constexpr int kNeighbours = 4;  // the most sites that are walked together

// One output site's connections.
struct Row {
  const int32_t* taps;
  int64_t count;
  int64_t weights;  // the offset in w of the first one's matrix
};

INLINE Row RowOf(const Shape& shape, const Table& table, int64_t s) {
  const int64_t first = table.starts ? table.starts[s] : s * table.taps;
  return {table.entries + first, table.starts ? table.starts[s + 1] - first : table.taps,
          table.shared ? 0 : first * shape.channels * shape.features};
}

// Calls visit(tap, input, count) for each run of taps that read consecutive sites of `inputs`.
// No run crosses `split`.
template <typename Visit>
INLINE void ForEachRun(const Row& row, Range inputs, int64_t split, Visit visit) {
  const int32_t* taps = row.taps;
  const int64_t count = row.count;
  for (int64_t tap = 0, length; tap < count; tap += length) {
    const int64_t input = taps[tap];
    length = 1;
    if (input < inputs.begin || input >= inputs.end) continue;
    const int64_t longest = Min(count - tap, (input < split ? split : inputs.end) - input);
    while (length < longest && taps[tap + length] == input + length) ++length;
    visit(tap, input, length);
  }
}

// Calls visit(inputs, spans, count) for each stretch of consecutive inputs that the same `count` of
// some `sites` read. Each span has one site's weights for the stretch, and its cotangent.
template <typename Visit>
INLINE void ForEachStretch(const Shape& shape, const Table& table, Range sites, const float* w,
                           const float* dy, Visit visit) {
  struct Run {
    const int32_t *tap, *last;
    Range inputs;
    Span span;
  } runs[kNeighbours];
  const int64_t matrix = shape.channels * shape.features, count = sites.end - sites.begin;
  auto advance = [&](Run& run) {
    for (; run.tap < run.last && *run.tap < 0; ++run.tap) run.span.a += matrix;
    run.inputs.begin = run.inputs.end = run.tap < run.last ? *run.tap : INT64_MAX;
    for (; run.tap < run.last && *run.tap == run.inputs.end; ++run.tap) ++run.inputs.end;
  };
  for (int64_t i = 0; i < count; ++i) {
    const Row row = RowOf(shape, table, sites.begin + i);
    const float* own = dy + (sites.begin + i) * shape.features * shape.batch;
    advance(runs[i] = {row.taps, row.taps + row.count, {}, {w + row.weights, own, shape.features}});
  }
  for (;;) {
    Range next{INT64_MAX, INT64_MAX};
    for (int64_t i = 0; i < count; ++i) next.begin = Min(next.begin, runs[i].inputs.begin);
    if (next.begin == INT64_MAX) return;
    for (int64_t i = 0; i < count; ++i) {
      const Range own = runs[i].inputs;
      next.end = Min(next.end, own.begin == next.begin ? own.end : own.begin);
    }
    Span spans[kNeighbours];
    int found = 0;
    for (Run* run = runs; run < runs + count; ++run) {
      if (run->inputs.begin != next.begin) continue;
      spans[found++] = run->span;
      run->span.a += (next.end - next.begin) * matrix;
      if ((run->inputs.begin = next.end) == run->inputs.end) advance(*run);
    }
    visit(next, spans, found);
  }
}

}  // namespace
}  // namespace partition
