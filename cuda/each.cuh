// A kernel that gives each thread one index. Its work is a struct with an operator(), which the
// launch copies to the GPU.
#pragma once

#include "cuda/device.cuh"

namespace ddp::cuda {

constexpr int kEachThreads = 256;

// Four neighbouring channels, read or written in one access.
struct alignas(16) Four {
  float values[4];

  __device__ float& operator[](int k) { return values[k]; }
  __device__ float operator[](int k) const { return values[k]; }
};

__device__ inline Four& four(float* first) { return *reinterpret_cast<Four*>(first); }
__device__ inline Four four(const float* first) { return *reinterpret_cast<const Four*>(first); }

template <class Work>
__global__ void each_kernel(ptrdiff_t count, int step, Work work) {
  const ptrdiff_t i = (ptrdiff_t{blockIdx.x} * kEachThreads + threadIdx.x) * step;
  if (i < count) work(i);
}

// Calls work(i) for i = 0, step, 2 step, ... below `count`.
template <class Work>
void for_each(cudaStream_t stream, ptrdiff_t count, int step, const Work& work) {
  if (count == 0) return;
  launch(each_kernel<Work>, blocks_for(count / step, kEachThreads), kEachThreads, stream, count,
         step, work);
}

}  // namespace ddp::cuda
