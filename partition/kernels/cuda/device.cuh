// All that the kernels ask of the card. The tests have a stand-in for this one file.
#pragma once

extern __shared__ __align__(16) float staged[];

#define INLINE __device__ __forceinline__

INLINE int Thread() { return threadIdx.x; }
INLINE int Block() { return blockIdx.x; }
INLINE void Barrier() { __syncthreads(); }
INLINE int Shuffle(int value, int lane) { return __shfl_sync(~0u, value, lane); }
INLINE float Shuffle(float value, int lane) { return __shfl_sync(~0u, value, lane); }
INLINE int CountLanes(bool holds) { return __popc(__ballot_sync(~0u, holds)); }

// Where an access is not `valid`, a load gives zeros and a store does nothing.
INLINE float Load(const float* at, bool valid) { return valid ? __ldg(at) : 0.f; }
INLINE float2 LoadPair(const float* at, bool valid) {
  return valid ? __ldg(reinterpret_cast<const float2*>(at)) : float2{0.f, 0.f};
}
// Of 1, 2 or 4 bytes.
INLINE unsigned LoadBits(const char* at, int bytes) {
  return bytes == 4   ? __ldg(reinterpret_cast<const unsigned*>(at))
         : bytes == 2 ? __ldg(reinterpret_cast<const unsigned short*>(at))
                      : __ldg(reinterpret_cast<const unsigned char*>(at));
}
INLINE float FromBits(unsigned bits) { return __uint_as_float(bits); }
// Of what this thread has stored.
INLINE float Reload(const float* at, bool valid) { return valid ? *at : 0.f; }
INLINE void Store(float* at, float value, bool valid) {
  if (valid) *at = value;
}
INLINE void StorePair(float* at, float2 value, bool valid) {
  if (valid) *reinterpret_cast<float2*>(at) = value;
}
INLINE float2 StagedPair(int at, bool valid) {
  return valid ? *reinterpret_cast<const float2*>(staged + at) : float2{0.f, 0.f};
}

// Starts to copy 1, 2 or 4 floats into shared memory, or as many zeros.
INLINE void StartCopy(int to, const float* from, int floats, bool valid) {
  const unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(staged + to));
  const unsigned long long source = __cvta_generic_to_global(from);
  const int bytes = valid ? 4 * floats : 0;
  if (floats == 4) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(source), "r"(bytes) : "memory");
  } else if (floats == 2) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                 :: "r"(address), "l"(source), "r"(bytes) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                 :: "r"(address), "l"(source), "r"(bytes) : "memory");
  }
}
INLINE void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE unsigned ToTf32(float value) {
  unsigned bits;
#if __CUDA_ARCH__ >= 900  // where the other rounding of ties takes several instructions
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}
INLINE unsigned ToBfloat16s(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
INLINE void MmaTf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
INLINE void MmaBfloat16(float (&c)[4], const unsigned (&a)[2], unsigned b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(b));
}
