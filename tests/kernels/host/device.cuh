// Stands in for the kernels' device.cuh. Fragments lie as in "Matrix Fragments for mma.m16n8k8" of
// NVIDIA's PTX manual, where a lane's group is lane / 4, and its place in the group is lane % 4.
#pragma once

#include <cmath>

#include "machine.h"

#define INLINE inline
#define __global__
#define __launch_bounds__(...)

struct float2 {
  float x, y;
};

template <typename To, typename From>
To Bits(From value) {
  To bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline int Thread() { return Machine::now->thread; }
inline int Block() { return Machine::now->block; }
inline void Barrier(int line = __builtin_LINE()) { Machine::now->Barrier(line); }

template <typename T>
T Shuffle(T value, int lane) {
  return Bits<T>(Machine::now->Exchange(&value, 4)[lane % 32].words[0]);
}

inline int CountLanes(bool holds) {
  const uint32_t own = holds;
  const auto* all = Machine::now->Exchange(&own, 4);
  return std::count_if(all, all + 32, [](const auto& offer) { return offer.words[0]; });
}

inline float Load(const float* at, bool valid) {
  Machine::now->Access(at, 4, valid);
  return valid ? *at : 0;
}

inline float2 LoadPair(const float* at, bool valid) {
  Machine::now->Access(at, 8, valid);
  return valid ? float2{at[0], at[1]} : float2{};
}

inline unsigned LoadBits(const char* at, int bytes) {
  Machine::now->Access(at, bytes, true);
  unsigned bits = 0;
  std::memcpy(&bits, at, bytes);
  return bits;
}

inline float FromBits(unsigned bits) { return Bits<float>(bits); }

inline float Reload(const float* at, bool valid) {
  if (valid) Machine::now->Own(at);
  return Load(at, valid);
}

inline void Store(float* at, float value, bool valid) {
  Machine::now->Access(at, 4, valid);
  if (valid) Machine::now->Own(at), *at = value;
}

inline void StorePair(float* at, float2 value, bool valid) {
  Machine::now->Access(at, 8, valid);
  if (valid) Machine::now->Own(at), Machine::now->Own(at + 1), at[0] = value.x, at[1] = value.y;
}

inline float2 StagedPair(int at, bool valid) {
  if (!valid) return {};
  Machine::now->CheckAligned(4 * at, 8);
  return {Machine::now->ReadShared(at), Machine::now->ReadShared(at + 1)};
}

inline void StartCopy(int to, const float* from, int floats, bool valid) {
  Machine::now->CheckAligned(4 * to | reinterpret_cast<uintptr_t>(from), 4 * floats);
  for (int i = 0; i < floats; ++i) Machine::now->StartCopy(to + i, valid ? from[i] : 0);
}

inline void AwaitCopies() { Machine::now->AwaitCopies(); }

// To the nearest, and ties away from zero.
inline unsigned ToTf32(float value) {
  return std::isnan(value) ? 0x7fffe000 : (Bits<unsigned>(value) + 0x1000) & ~0x1fffu;
}

// To the nearest, and ties to even.
inline unsigned ToBfloat16s(float low, float high) {
  const auto rounded = [](float value) {
    const auto bits = Bits<unsigned>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

// c0 and c1 are in the row of the lane's group, and c2 and c3 eight rows below.
template <typename A, typename B>
void Mma(float (&c)[4], A a, B b) {
  const int lane = Thread() % 32;
  for (int i = 0; i < 4; ++i) {
    const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k) c[i] += a(row, k) * b(k, column);
  }
}

// a0 is at (group, place), a1 eight rows below, and a2 and a3 four columns to the right of those.
// b0 is at (place, group), and b1 four rows below.
inline void MmaTf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const unsigned own[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto* all = Machine::now->Exchange(own, sizeof own);
  Mma(c,
      [&](int row, int k) { return Bits<float>(all[row % 8 * 4 + k % 4].words[row / 8 + k / 4 * 2]); },
      [&](int k, int column) { return Bits<float>(all[column * 4 + k % 4].words[4 + k / 4]); });
}

// A register holds the steps 2 × place and 2 × place + 1, the first in its low half.
inline void MmaBfloat16(float (&c)[4], const unsigned (&a)[2], unsigned b) {
  const unsigned own[] = {a[0], a[1], b};
  const auto* all = Machine::now->Exchange(own, sizeof own);
  const auto half = [](unsigned bits, int k) { return Bits<float>(bits >> k % 2 * 16 << 16); };
  Mma(c, [&](int row, int k) { return half(all[row % 8 * 4 + k / 2].words[row / 8], k); },
      [&](int k, int column) { return half(all[column * 4 + k / 2].words[2], k); });
}
