// The vocabulary of the kernels.
#pragma once

#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace ddp::cuda {

// The 32 threads of a warp, its lanes, run together and can read each other's registers. When they
// touch neighbouring addresses, the GPU coalesces their accesses into one.
constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffff;

// launch(kernel, blocks, threads in a block, stream, the kernel's arguments...)
template <class... Arguments>
void launch(Arguments... arguments) {
  check(try_launch(arguments...), "starting a kernel");
}

// Blocks for `count` items. A grid may not be empty, and a kernel loops over what `most` leaves.
inline unsigned blocks_for(size_t count, size_t per_block, size_t most = 1 << 30) {
  return static_cast<unsigned>(std::clamp<size_t>((count + per_block - 1) / per_block, 1, most));
}

// Four floats in one access. Padding makes every row aligned for it, and long enough.
__device__ inline float4& four_at(float* first) { return *reinterpret_cast<float4*>(first); }
__device__ inline float4 four_at(const float* first) {
  return *reinterpret_cast<const float4*>(first);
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

template <class T>
__device__ T warp_sum(T value) {
  return across_warp(value, [](T a, T b) { return a + b; });
}

}  // namespace ddp::cuda
