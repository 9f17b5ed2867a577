// What only the hardware has. The tests' emulator replaces this file.
#pragma once

#include <cuda_runtime.h>

#include "engine/core/half.h"

namespace ddp::cuda {

template <class T>
__device__ T& dynamic_shared_memory() {
  extern __shared__ float4 memory[];
  return *reinterpret_cast<T*>(memory);
}

// An atomic increment with release order, among all blocks.
__device__ inline void increment_release(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// An atomic load with acquire order, among all blocks. It also empties this multiprocessor's L1.
__device__ inline unsigned load_acquire(const unsigned* counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Spins until is_over(), which reads memory, and ends the kernel with a fault if that takes
// seconds. It counts looks, since a clock would run on while another process has the GPU.
template <class IsOver>
__device__ void wait_until(const IsOver& is_over) {
  for (unsigned looks = 0; !is_over(); ++looks) {
    if (looks == 1U << 24) __trap();
  }
}

// sqrtf(x) and a / b to within 2 ulp, for |b| < 2^126. The exact ones are slow near zero.
__device__ inline float fast_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float fast_divide(float a, float b) { return __fdividef(a, b); }
__device__ inline float fast_log2(float x) { return __log2f(x); }

// A hint, which changes no result.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores 16 bytes if is_real, without a branch.
__device__ inline void store_words(void* to, const uint32_t (&words)[4], bool is_real) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1,%2,%3,%4};}" ::"l"(to),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int{is_real}));
}

// Rounds both to the nearest bf16. In a word of two, the first has the low bits.
__device__ inline uint32_t pack_bf16(float first, float second) {
#if __CUDA_ARCH__ >= 800
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
#else
  return to_bf16(first) | uint32_t{to_bf16(second)} << 16;
#endif
}

// a + b in each half of the words, rounded to the nearest bf16.
__device__ inline uint32_t add_bf16_pairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3f803f80), "r"(b));
  return a;
#else
  return pack_bf16(from_bf16(a) + from_bf16(b), from_bf16(a >> 16) + from_bf16(b >> 16));
#endif
}

// The rest came with sm_80. A kernel that uses it returns at once unless this holds, so that it
// still compiles for older GPUs.
__device__ inline bool has_bf16_instructions() {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return false;
#endif
}

__device__ inline uint32_t shared_address(const void* address) {
  return __cvta_generic_to_shared(address);
}

// Starts to copy 16 bytes to shared memory. Unless is_real, it reads nothing and writes zeros.
__device__ inline void copy_async(void* to, const void* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_real ? 16 : 0)
               : "memory");
}

// The same for one float.
__device__ inline void copy_float_async(float* to, const float* from, bool is_real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(is_real ? 4 : 0)
               : "memory");
}

// Waits for this thread's copies.
__device__ inline void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A whole warp calls the next three. They go by a lane's number as 4 g + t.

// Loads four 8 x 8 matrices from shared memory. Lane 8 i + j points at row j of the i-th, and each
// lane's words[i] becomes that matrix's (g, 2t) and (g, 2t + 1).
__device__ inline void load_matrices(uint32_t (&words)[4], const uint16_t* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but words[i] becomes (2t, g) and (2t + 1, g).
__device__ inline void load_transposed_matrices(uint32_t (&words)[4], const uint16_t* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16 x 8) += a (16 x 16) b (16 x 8). A lane's c[i] is (g + i / 2 * 8, 2t + i % 2), and its a[i]
// starts at (g + i % 2 * 8, 2t + i / 2 * 8). b0 is (2t, g) and (2t + 1, g), and b1 is 8 rows lower.
__device__ inline void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace ddp::cuda
