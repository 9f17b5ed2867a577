// What a linear layer needs beside cuBLAS's products.
#pragma once

#include "cuda/head.h"
#include "cuda/loops.cuh"

namespace ddp::cuda {

// The bias and the epilogue. cuBLAS has left the product in y.
struct LinearFinish : Linear {
  __device__ void element(int r, int c) const { finish(r, c, y.at(r, c)); }

  __device__ void vector(int r, int c) const {
    Vector z = load(y, r, c);
    if (bias) z += load(bias, 0, c);
    if (keeps_gelu_input()) store(y, r, c, z);
    for (int k = 0; k < 4; ++k) z[k] = epilogue.activated(z[k]);
    if (epilogue.drops()) {
      const DropoutFactors factors(epilogue.dropout, y, r);
      for (int k = 0; k < 4; ++k) z[k] *= factors[c + k];
    }
    if (epilogue.residual) z += load(epilogue.residual, r, c);
    store(output(), r, c, z);
  }
};

// Between the product that makes dx and the one that makes dweight.
struct ThroughGelu : LinearBackward {
  __device__ void element(int r, int c) const { through_gelu(r, c); }
};

// Takes dy through the ReLU, and sums its columns.
struct BiasGradient {
  LinearBackward op;
  Scratch* scratch;

  __device__ Terms terms(int r, int c) const {
    if (op.relu_y && !(op.relu_y.at(r, c) > 0)) op.dy.set(r, c, 0);
    return {op.dy.at(r, c)};
  }

  // The same for a vector, in rows that are aligned.
  __device__ void add(int r, int c, Vector& sum, Vector& /*unused*/) const {
    Vector dz = load(op.dy, r, c);
    if (op.relu_y) {
      dz = where_positive(load(op.relu_y, r, c), dz);
      store(op.dy, r, c, dz);
    }
    sum += dz;
  }

  __device__ void finish(int c, Sums sums) const {
    if (!op.dbias || c >= op.dy.cols()) return;
    op.dbias.put(0, c, op.gradient_scale() * static_cast<float>(sums.first));
    if (c > 0 || !op.fused_sgd) return;
    // cuBLAS reads these when it runs, so that the learning rate is not frozen into a graph.
    scratch->alpha = op.gradient_scale();
    scratch->beta = 1;
  }
};

// Rows are short, so two blocks a multiprocessor will do, and leave the last one less to add up.
constexpr int kMostHeadBlocks = Scratch::kFullGrid / 4;
static_assert(kMostHeadBlocks * kMostHeadClasses <= Scratch::kParts);

// Calls take(c, sum) for each column, with the sum over the rows that the block's warps name.
template <class Take>
__device__ void sum_rows(const float* first, int stride, int rows, int cols, int row, int step,
                         const Take& take) {
  for (int c = lane(); c - lane() < cols; c += kLanes) {
    float sum = 0;
    for (int r = row; c < cols && r < rows; r += step) sum += first[r * stride + c];
    sum = sum_over_warps(sum);
    if (warp() == 0 && c < cols) take(c, sum);
  }
}

// The bias, the loss and the bias's gradient as one launch: for few classes, starting a kernel
// takes longer than running it. The bias changes in the last block alone, when all others have read
// it.
static __global__ void head_kernel(Tensor biases, Loss loss, BiasGradient bias) {
  const int classes = loss.logits.cols();
  const auto rows = static_cast<int>(loss.logits.rows());
  Sums sums;
  for (int r = first_row(); r < rows; r += row_step()) {
    for (int c = lane(); c < classes; c += kLanes) loss.logits[r][c] += biases[0][c];
    sums += loss.row(r, Warp{lane()});
  }
  float* parts = bias.scratch->parts;  // (blocks, classes)
  sum_rows(loss.dlogits[0], loss.dlogits.stride, rows, classes, first_row(), row_step(),
           [&](int c, float sum) { parts[blockIdx.x * classes + c] = sum; });
  if (!finish_over_grid(loss, sums, bias.scratch)) return;
  sum_rows(parts, classes, gridDim.x, classes, warp(), kWarps,
           [&](int c, float sum) { bias.finish(c, {sum}); });
}

}  // namespace ddp::cuda
