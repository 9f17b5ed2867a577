// Attention in bf16 as one kernel each way.
#pragma once

#include "cuda/kernels.h"
#include "engine/ops/attention.h"

namespace ddp::cuda {

// Whether there are kernels for it that fit that GPU.
bool can_fuse_attention(const Tensor& y, int heads, GpuSize gpu);

void run_fused(cudaStream_t stream, const Attention& op);
void run_fused(cudaStream_t stream, GpuSize gpu, const AttentionBackward& op);

}  // namespace ddp::cuda
