// The passes over all weights. They are bound by memory, so a thread takes four in each access.
#pragma once

#include "cuda/loops.cuh"
#include "engine/ops/update.h"

namespace ddp::cuda {

// The grid is the same on every GPU, so that all get the same bits.
static __global__ void __launch_bounds__(kThreads)
    squares_kernel(SumSquares op, unsigned vectors, Scratch* scratch) {
  double sum = 0;
  _Pragma("unroll 4") for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < vectors;
                           i += gridDim.x * kThreads) {
    const Vector gradients = op.gradients.as<Vector>()[i];
    for (const double gradient : gradients.values) sum += gradient * gradient;
  }
  finish_over_grid(op, {sum}, scratch);
}

static __global__ void __launch_bounds__(kThreads) update_kernel(Update op, unsigned vectors) {
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= vectors) return;
  const auto read = [&](const Tensor& all) { return all ? all.as<Vector>()[i] : Vector{}; };
  const auto write = [&](const Tensor& all, Vector values) {
    if (all) all.as<Vector>()[i] = values;
  };
  const Vector gradient = read(op.gradients);
  Vector weight = read(op.weights);
  Vector first = read(op.first_moment);
  Vector second = read(op.second_moment);
  Vector average = read(op.average);
  const Update::Factors factors = op.factors_of(i / (kParameterBlock / 4));
  for (int k = 0; k < 4; ++k) {
    weight[k] = op.stepped(factors, weight[k], gradient[k], first[k], second[k]);
    average[k] = moved_average(average[k], weight[k], op.average_rate);
  }
  write(op.weights, weight);
  write(op.first_moment, first);
  write(op.second_moment, second);
  write(op.average, average);
  if (op.bf16_weights) store_packed<4>(op.bf16_weights.data, 4 * i, /*is_bf16=*/true, weight);
}

inline void run_tuned(const GpuLoops& on, const SumSquares& op) {
  const auto vectors = static_cast<unsigned>(op.gradients.size() / 4);
  launch_tuned(squares_kernel, blocks_for(vectors, kThreads, Scratch::kFullGrid), kThreads, 0,
               on.stream, op, vectors, on.scratch);
}

inline void run_tuned(const GpuLoops& on, const Update& op) {
  const auto vectors = static_cast<unsigned>(op.weights.size() / 4);
  launch_tuned(update_kernel, blocks_for(vectors, kThreads), kThreads, 0, on.stream, op, vectors);
}

}  // namespace ddp::cuda
