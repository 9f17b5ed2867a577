// The vocabulary of the kernels.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

// An array stays in registers only if its function is inlined, and its loops are unrolled.
#define DDP_DEVICE __device__ __forceinline__
#define DDP_UNROLL _Pragma("unroll")
#define DDP_ROLLED _Pragma("unroll 1")

namespace ddp::cuda {

// The 32 threads of a warp, its lanes, run together and can read each other's registers. When they
// touch neighbouring addresses, the GPU coalesces their accesses into one.
constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;

constexpr int kThreads = 256;  // in a block
constexpr int kWarps = kThreads / kLanes;

// Where a warp takes a row, and its lanes the columns.
__device__ inline int lane() { return threadIdx.x % kLanes; }
__device__ inline int warp() { return threadIdx.x / kLanes; }
__device__ inline int first_row() { return blockIdx.x * kWarps + warp(); }
__device__ inline int row_step() { return gridDim.x * kWarps; }

// launch(kernel, blocks, threads in a block, stream, the kernel's arguments...)
template <class... Arguments>
void launch(Arguments... arguments) {
  check(try_launch(arguments...), "starting a kernel");
}

// The same, with the bytes of dynamic shared memory before the stream.
template <class... Arguments>
void launch_tuned(Arguments... arguments) {
  check(try_launch_tuned(arguments...), "starting a kernel");
}

// Blocks for `count` items. A grid may not be empty, and a kernel loops over what `most` leaves.
inline unsigned blocks_for(size_t count, size_t per_block, size_t most = 1 << 30) {
  return static_cast<unsigned>(std::clamp<size_t>((count + per_block - 1) / per_block, 1, most));
}

// Four floats in one access. Padding makes every row aligned for it, and long enough.
struct alignas(16) Vector {
  float values[4];

  __device__ float& operator[](int k) { return values[k]; }
  __device__ float operator[](int k) const { return values[k]; }
  __device__ void operator+=(Vector other) {
    for (int k = 0; k < 4; ++k) values[k] += other[k];
  }
};

__device__ inline Vector& vector_at(float* first) { return *reinterpret_cast<Vector*>(first); }
__device__ inline Vector vector_at(const float* first) {
  return *reinterpret_cast<const Vector*>(first);
}

struct alignas(8) Bf16Vector {
  uint16_t values[4];
};

// The same for an activation of either type. All threads take the same branch, which costs nothing.
__device__ inline Vector load(const Tensor& x, ptrdiff_t r, int c) {
  if (x.type == Tensor::f32) return vector_at(x[r] + c);
  const Bf16Vector halves = x.as<Bf16Vector>()[(r * x.stride + c) / 4];
  Vector floats{};
  for (int k = 0; k < 4; ++k) floats[k] = from_bf16(halves.values[k]);
  return floats;
}

__device__ inline void store(const Tensor& y, ptrdiff_t r, int c, Vector floats) {
  if (y.type == Tensor::f32) {
    vector_at(y[r] + c) = floats;
    return;
  }
  Bf16Vector halves{};
  for (int k = 0; k < 4; ++k) halves.values[k] = to_bf16(floats[k]);
  y.as<Bf16Vector>()[(r * y.stride + c) / 4] = halves;
}

__device__ inline Vector where_positive(Vector y, Vector dy) {
  for (int k = 0; k < 4; ++k) dy[k] = y[k] > 0 ? dy[k] : 0;
  return dy;
}

// Combines the lanes' values, and gives every lane the result. In each of five rounds a lane swaps
// with the one whose number differs in one bit. All 32 lanes must call it.
template <class T, class Combine>
__device__ T across_warp(T value, Combine combine) {
  for (int bit = kLanes / 2; bit > 0; bit /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  }
  return value;
}

// The lanes of a row, as OneLane is on the host.
struct Warp {
  int first;
  static constexpr int count = kLanes;

  template <class T>
  __device__ static T sum(T own) {
    return across_warp(own, [](T a, T b) { return a + b; });
  }
  __device__ static float max(float own) {
    return across_warp(own, [](float a, float b) { return fmaxf(a, b); });
  }
};

// Blocks cannot wait for each other. So each leaves its part of a sum in memory and calls this,
// with all its threads, and the last to do so adds the parts up. That saves a launch, and the order
// of the sum does not depend on which block it is. The last call takes *done back to zero.
__device__ inline bool is_last_block(unsigned* done, unsigned blocks) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();  // the block's part is visible before it is counted
    is_last = atomicInc(done, blocks - 1) == blocks - 1;
    __threadfence();  // and the others' parts are read after that
  }
  __syncthreads();
  return is_last;
}

}  // namespace ddp::cuda
