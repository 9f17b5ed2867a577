// What the kernels share, and the few that are no operation's. Every sum has one fixed order, so
// runs repeat bit for bit.
#pragma once

#include "cuda/runtime.h"
#include "engine/ops/loops.h"

namespace ddp::cuda {

// Device memory in which a block leaves something for another, or a kernel for the next.
struct Scratch {
  // Eight blocks for each of an H100's 132 multiprocessors keep its memory busy. The figure is the
  // same on every GPU, since it decides the order of sums.
  static constexpr int kFullGrid = 8 * 132;
  static constexpr int kParts = 64 * kFullGrid;

  alignas(16) float parts[kParts];
  Sums block_sums[kFullGrid];
  unsigned blocks_done[kFullGrid];  // zero between kernels
  float alpha;                      // of the product that makes dweight: -lr for fused SGD, else 1
  float beta;                       // 1 to accumulate, else 0
};

void add(cudaStream_t stream, Tensor term, Tensor sum);

// Does nothing. Returns the launch's status, which tells whether the build has code for the GPU.
cudaError_t probe(cudaStream_t stream);

}  // namespace ddp::cuda
