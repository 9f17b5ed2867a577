// Every kernel starts through one of these functions, which the tests' emulator replaces.
#pragma once

#include <cuda_runtime.h>

namespace ddp::cuda {

template <class... Parameters, class... Arguments>
cudaError_t try_launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
                       Arguments... arguments) {
  kernel<<<grid, block, 0, stream>>>(arguments...);
  return cudaGetLastError();
}

// For a kernel that proves itself before a job uses it: see proof.h.
template <class... Parameters, class... Arguments>
cudaError_t try_launch_tuned(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
                             cudaStream_t stream, Arguments... arguments) {
  // The limit is never lowered, since a graph may hold a launch that needs more.
  cudaFuncAttributes now{};
  if (shared_bytes == 0 ||
      (cudaFuncGetAttributes(&now, kernel) == cudaSuccess &&
       (shared_bytes <= now.maxDynamicSharedSizeBytes ||
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes) ==
            cudaSuccess))) {
    kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
  }
  return cudaGetLastError();
}

// How many of its blocks a multiprocessor holds. An error is left for the launch to report.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads) {
  int blocks = 1;
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, 0);
  return blocks;
}

// All its blocks are resident at once, so they can wait for each other.
template <class Parameter>
cudaError_t try_launch_cooperative(void (*kernel)(Parameter), dim3 grid, dim3 block,
                                   int shared_bytes, cudaStream_t stream, Parameter argument) {
  void* arguments[] = {&argument};
  if (cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes) ==
      cudaSuccess) {
    cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel), grid, block, arguments,
                                shared_bytes, stream);
  }
  return cudaGetLastError();
}

}  // namespace ddp::cuda
