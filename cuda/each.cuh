// A kernel that gives each thread one index. Its work is a struct with an operator(), which the
// launch copies to the GPU.
#pragma once

#include "cuda/device.cuh"

namespace ddp::cuda {

// An int will do for the index, since the backend refuses larger tensors. It divides much faster.
template <class Work>
__global__ void each_kernel(ptrdiff_t count, int step, Work work) {
  const ptrdiff_t i = (ptrdiff_t{blockIdx.x} * kThreads + threadIdx.x) * step;
  if (i < count) work(static_cast<int>(i));
}

// Calls work(i) for i = 0, step, 2 step, ... below `count`.
template <class Work>
void for_each(cudaStream_t stream, ptrdiff_t count, int step, const Work& work) {
  if (count == 0) return;
  launch(each_kernel<Work>, blocks_for(count / step, kThreads), kThreads, stream, count, step,
         work);
}

}  // namespace ddp::cuda
