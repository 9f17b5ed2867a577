// The loops of ops/loops.h as kernels, which run any operation's plain form on the GPU.
#pragma once

#include "cuda/blas.h"
#include "cuda/chain.cuh"
#include "cuda/column_sums.cuh"

namespace ddp::cuda {

// An int will do for the index, since the backend refuses larger tensors. It divides much faster.
template <class Work>
__global__ void each_kernel(ptrdiff_t count, Work work) {
  const ptrdiff_t i = ptrdiff_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i < count) work(static_cast<int>(i));
}

// Gives a thread each of work(0), work(1), ... below `count`.
template <bool kProvesItself = false, class Work>
void for_each(cudaStream_t stream, ptrdiff_t count, const Work& work) {
  if (count == 0) return;
  const unsigned blocks = blocks_for(count, kThreads);
  if constexpr (kProvesItself) {
    launch_tuned(each_kernel<Work>, blocks, kThreads, 0, stream, count, work);
  } else {
    launch(each_kernel<Work>, blocks, kThreads, stream, count, work);
  }
}

// Neighbouring threads take neighbouring columns, so that their accesses coalesce.
template <class Op>
struct RowElements {
  Op op;
  int cols;
  int threads;  // that share a row

  __device__ void operator()(int i) const {
    for (int c = i % threads; c < cols; c += threads) op.element(i / threads, c);
  }
};

template <class Op>
struct RowVectors {
  Op op;
  int vectors;  // in a row

  __device__ void operator()(int i) const { op.vector(i / vectors, i % vectors * 4); }
};

template <class Op>
__global__ void rows_kernel(Op op, int rows) {
  if (first_row() < rows) op.row(first_row(), Warp{lane()});
}

// For each lane, the sum of its value over the block's warps; valid in warp 0. Warps can only meet
// in shared memory, and every thread of the block must reach each barrier.
template <class T>
__device__ T sum_over_warps(T value) {
  __shared__ T values[kWarps][kLanes];
  values[warp()][lane()] = value;
  __syncthreads();  // all have written
  T sum = 0;
  for (int w = 0; warp() == 0 && w < kWarps; ++w) sum += values[w][lane()];
  __syncthreads();  // warp 0 has read, so the next call may write
  return sum;
}

// Valid in warp 0.
__device__ inline Sums sum_over_block(Sums own) {
  own = {sum_over_warps(own.first), sum_over_warps(own.second)};
  return warp() == 0 ? Sums{Warp::sum(own.first), Warp::sum(own.second)} : own;
}

// Gives op.finish() the sum of all threads' values. Returns true in the block that has done so.
template <class Op>
__device__ bool finish_over_grid(const Op& op, Sums sums, Scratch* scratch) {
  sums = sum_over_block(sums);
  if (threadIdx.x == 0) scratch->block_sums[blockIdx.x] = sums;
  if (!is_last_block(scratch->blocks_done, gridDim.x)) return false;
  sums = {};
  for (unsigned b = threadIdx.x; b < gridDim.x; b += kThreads) sums += scratch->block_sums[b];
  sums = sum_over_block(sums);
  if (threadIdx.x == 0) op.finish(sums);
  return true;
}

template <class Op>
__global__ void total_kernel(Op op, int rows, Scratch* scratch) {
  Sums sums;
  for (int r = first_row(); r < rows; r += row_step()) sums += op.row(r, Warp{lane()});
  finish_over_grid(op, sums, scratch);
}

template <class Op>
struct ColumnTerms {
  Op op;
  int cols;

  __device__ void add(int r, int c, Vector& first, Vector& second) const {
    for (int k = 0; k < 4; ++k) {
      const Terms terms = c + k < cols ? op.terms(r, c + k) : Terms{};
      first[k] += terms.first;
      second[k] += terms.second;
    }
  }
  __device__ void finish(int c, Sums sums) const {
    if (c < cols) op.finish(c, sums);
  }
};

struct GpuLoops {
  cudaStream_t stream;
  Scratch* scratch;
  Blas* blas = nullptr;
  GpuSize gpu{};

  template <class Kind, bool kBackward>
  void chain(const ChainPass<Kind, kBackward>& op) const {
    run_chain<Kind::kNarrowest>(stream, gpu, blas->workspace(), op);
  }

  void multiply(const BatchedMatmul& op) const {
    if (op.c.count() > 0) blas->multiply(op);
  }

  // Where there are enough to fill the GPU anyway, a thread takes four, and finds their row once.
  template <class Op>
  void elements(const Tensor& all, const Op& op) const {
    const int threads = all.size() < 1 << 20 ? all.cols() : (all.cols() + 3) / 4;
    for_each(stream, all.rows() * threads, RowElements<Op>{op, all.cols(), threads});
  }

  // For tuned forms, op.vector(r, c). The last four of a row may reach into its padding.
  template <class Op>
  void vectors(const Tensor& all, const Op& op) const {
    const int vectors = (all.cols() + 3) / 4;
    for_each(stream, all.rows() * vectors, RowVectors<Op>{op, vectors});
  }

  template <class Op>
  void rows(ptrdiff_t count, int /*cols*/, const Op& op) const {
    if (count == 0) return;
    launch(rows_kernel<Op>, blocks_for(count, kWarps), kThreads, stream, op,
           static_cast<int>(count));
  }

  template <class Op>
  void total(const Tensor& all, const Op& op) const {
    launch(total_kernel<Op>, blocks_for(all.rows(), kWarps, Scratch::kFullGrid), kThreads, stream,
           op, static_cast<int>(all.rows()), scratch);
  }

  template <class Op>
  void columns(const Tensor& all, const Op& op) const {
    sum_columns(stream, all, ColumnTerms<Op>{op, all.cols()}, scratch);
  }
};

}  // namespace ddp::cuda
