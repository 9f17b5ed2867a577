#include "cuda/loops.cuh"
#include "engine/ops/elementwise.h"

namespace ddp::cuda {
namespace {

__global__ void probe_kernel() {}

}  // namespace

void add(cudaStream_t stream, Tensor term, Tensor sum) {
  GpuLoops{stream, nullptr}.elements(sum, Add{sum, term, sum});
}

cudaError_t probe(cudaStream_t stream) { return try_launch(probe_kernel, 1, 1, stream); }

}  // namespace ddp::cuda
