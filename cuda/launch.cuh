// Every kernel starts through this one function, which the tests' emulator replaces.
#pragma once

#include <cuda_runtime.h>

namespace ddp::cuda {

template <class... Parameters, class... Arguments>
cudaError_t try_launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
                       Arguments... arguments) {
  kernel<<<grid, block, 0, stream>>>(arguments...);
  return cudaGetLastError();
}

}  // namespace ddp::cuda
