#include "cuda/loops.cuh"
#include "engine/ops/elementwise.h"

namespace ddp::cuda {
namespace {

__global__ void probe_kernel() {}

struct ParameterGradients {
  Gradient of[kMostChainParameters];
};

// The grid is (cols / 32, parameters). A block has 8 threads across, with four columns each, and
// 128 down.
__global__ void __launch_bounds__(1024)
    add_parts_kernel(const __grid_constant__ ParameterGradients gradients, const float* parts,
                     unsigned blocks, unsigned cols) {
  __shared__ float of_warps[kLanes][kLanes + 1];
  const Gradient& gradient = gradients.of[blockIdx.y];
  if (!gradient) return;
  const unsigned col = blockIdx.x * kLanes + threadIdx.x % 8 * 4;
  Vector sum{};
  _Pragma("unroll 4") for (unsigned b = threadIdx.x / 8; col < cols && b < blocks; b += 128) {
    sum += vector_at(parts + (blockIdx.y * blocks + b) * cols + col);
  }
  for (int k = 0; k < 4; ++k) {
    sum[k] += __shfl_xor_sync(kAllLanes, sum[k], 8);
    sum[k] += __shfl_xor_sync(kAllLanes, sum[k], 16);
    if (lane() < 8) of_warps[warp()][4 * lane() + k] = sum[k];
  }
  __syncthreads();
  const float total = Warp::sum(of_warps[lane()][warp()]);
  const unsigned own = blockIdx.x * kLanes + warp();
  if (lane() == 0 && own < cols)
    gradient[0][own] = total + (gradient.accumulate ? gradient[0][own] : 0);
}

}  // namespace

void add(cudaStream_t stream, Tensor term, Tensor sum) {
  GpuLoops{stream, nullptr}.elements(sum, Add{sum, term, sum});
}

void add_column_sums(cudaStream_t stream, const ChainParameters& parameters, const float* parts,
                     unsigned blocks, unsigned cols) {
  ParameterGradients gradients{};
  unsigned count = 0;
  for (unsigned p = 0; p < kMostChainParameters; ++p) {
    gradients.of[p] = parameters.at[p].gradient;
    if (gradients.of[p]) count = p + 1;
  }
  if (count == 0) return;
  launch(add_parts_kernel, dim3(blocks_for(cols, kLanes), count), 1024, stream, gradients, parts,
         blocks, cols);
}

cudaError_t probe(cudaStream_t stream) { return try_launch(probe_kernel, 1, 1, stream); }

}  // namespace ddp::cuda
