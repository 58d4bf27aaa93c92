// The product of a few examples with weights in int8 or bfloat16, which are read as they lie.
#include <teams.cuh>

constexpr int kExamples = 4;

// A lane takes `pack` features, which fill a word or are one, for up to four examples.
template <int kBytes, int kPack>
INLINE void NarrowSums(const Seat& seat, const int* read, const float* part, const float* halo,
                       const char* w, const float* bias, float* y, int channels, int features,
                       int batch, int split, int rectify) {
  const int feature = seat.column % (features / kPack) * kPack;
  const int example = seat.column / (features / kPack) * kExamples;
  float sums[kPack][kExamples] = {};
  int k = seat.begin + seat.way / channels, c = seat.way % channels;
  const int more_k = seat.ways / channels, more_c = seat.ways % channels;
#pragma unroll 4
  while (k < seat.end) {
    const int site = read[k];
    const char* at = w + ((Index(k) * channels + c) * features + feature) * kBytes;
    const unsigned bits = LoadBits(at, kBytes * kPack);
    const float* x = RowOf(part, halo, split, site < 0 ? 0 : site, channels * batch) + c * batch;
#pragma unroll
    for (int b = 0; b < kExamples; ++b) {
      const bool there = site >= 0 && example + b < batch;
      const float value = Load(x + example + b, there);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const float weight = kBytes == 1 ? float(static_cast<signed char>(bits >> 8 * i))
                                         : FromBits(bits >> 8 * kBytes * i << 16);
        if (there) sums[i][b] += weight * value;
      }
    }
    k += more_k, c += more_c;
    if (c >= channels) ++k, c -= channels;
  }
#pragma unroll
  for (int i = 0; i < kPack * kExamples; ++i) {
    const int b = example + i % kExamples;
    const Index at = Index(seat.row) * features + feature + i / kExamples;
    const bool stores = seat.busy && seat.way == 0 && b < batch;
    float sum = sums[i / kExamples][i % kExamples];
    sum = Together(sum, seat.columns, seat.columns * seat.ways, false) + Load(bias + at, stores);
    Store(y + at * batch + b, rectify && sum < 0 ? 0 : sum, stores);
  }
}

extern "C" __global__ void narrow_sums(const int* starts, const int* read, const float* part,
                                       const float* halo, const char* w, const float* bias,
                                       float* y, int threads, int rows, int width, int columns,
                                       int ways, int channels, int features, int batch, int split,
                                       int rectify, int bytes, int pack) {
  const Seat seat(starts, rows, width, columns, ways, threads);
#define SUMS(kBytes, kPack)                                                                     \
  if (bytes == kBytes && pack == kPack)                                                         \
  NarrowSums<kBytes, kPack>(seat, read, part, halo, w, bias, y, channels, features, batch, split, \
                            rectify)
  SUMS(1, 1);
  SUMS(1, 4);
  SUMS(2, 1);
  SUMS(2, 2);
#undef SUMS
}
