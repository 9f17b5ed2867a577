// What the kernels share, and the few that are no operation's. Every sum has one fixed order, so
// runs repeat bit for bit.
#pragma once

#include "cuda/runtime.h"
#include "engine/ops/chain.h"

namespace ddp::cuda {

// cuBLAS has so much, without which it may allocate within a step. Kernels borrow it in between.
constexpr size_t kWorkspaceBytes = size_t{32} << 20;

// What the tuned kernels' grids go by.
struct GpuSize {
  int multiprocessors = 0;
  size_t shared_bytes = 0;       // that a block may have
  bool is_reproducible = false;  // no order of a sum may then depend on the multiprocessors

  // For a grid that decides the order of a sum.
  int multiprocessors_for_sums() const { return is_reproducible ? 132 : multiprocessors; }
};

// Device memory in which a block leaves something for another, or a kernel for the next.
struct Scratch {
  // Eight blocks for each of an H100's 132 multiprocessors keep its memory busy. The figure is the
  // same on every GPU, since it decides the order of sums.
  static constexpr int kFullGrid = 8 * 132;
  static constexpr int kParts = 64 * kFullGrid;

  alignas(16) float parts[kParts];
  Sums block_sums[kFullGrid];
  unsigned blocks_done[kFullGrid];  // zero between kernels
  float alpha, beta;  // -lr and 1, for the product by which fused SGD moves the weights
  Sums checksum;
};

void add(cudaStream_t stream, Tensor term, Tensor sum);

// Adds up `parts`, which is (parameters, blocks, cols), into the parameters' gradients.
void add_column_sums(cudaStream_t stream, const ChainParameters& parameters, const float* parts,
                     unsigned blocks, unsigned cols);

// Does nothing. Returns the launch's status, which tells whether the build has code for the GPU.
cudaError_t probe(cudaStream_t stream);

}  // namespace ddp::cuda
