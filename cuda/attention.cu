#include "cuda/attention.h"

#include "cuda/attention_backward.cuh"

namespace ddp::cuda {

bool can_fuse_attention(const Tensor& y, int heads, GpuSize gpu) {
  constexpr int kLargestGridSide = 65535;
  bool has_room = false;
  with_head_size(y.cols() / heads, [&](auto size) {
    has_room = sizeof(BackwardMemory<size, kTile>) <= gpu.shared_bytes;
  });
  return has_room && y.count() <= kLargestGridSide;
}

void run_fused(cudaStream_t stream, const Attention& op) {
  with_head_size(op.y.cols() / op.heads, [&](auto size) {
    const bool drops = op.mask.dropout != 0;
    launch_forward<size>(stream,
                         drops ? attention_kernel<size, true> : attention_kernel<size, false>, op);
  });
}

void run_fused(cudaStream_t stream, GpuSize gpu, const AttentionBackward& op) {
  with_head_size(op.y.cols() / op.heads, [&](auto size) {
    if (op.mask.dropout == 0) return launch_backward<size>(stream, gpu, op, PlainRule());
    launch_backward<size>(stream, gpu, op, DropoutRule(op.mask.dropout));
  });
}

}  // namespace ddp::cuda
