// Kernels that sum: along rows for the loss, down columns for the bias's gradient, and over all
// gradients for their norm. A block is 32 warps. A warp takes a row and its lanes take the columns,
// so that all accesses coalesce.
#include <climits>
#include <cmath>

#include "cuda/device.cuh"

namespace ddp::cuda {
namespace {

constexpr int kWarps = 32;
constexpr int kThreads = kWarps * kLanes;

__device__ int lane() { return threadIdx.x % kLanes; }
__device__ int warp() { return threadIdx.x / kLanes; }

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

// A row's softmax is exp(z - largest) / sum. Taking out the largest keeps exp from overflowing.
struct Softmax {
  float largest;
  float sum;

  __device__ Softmax(const float* z, int classes) : largest(-INFINITY), sum(0) {
    for (int c = lane(); c < classes; c += kLanes) largest = fmaxf(largest, z[c]);
    largest = across_warp(largest, [](float a, float b) { return fmaxf(a, b); });
    for (int c = lane(); c < classes; c += kLanes) sum += expf(z[c] - largest);
    sum = warp_sum(sum);
  }

  __device__ float probability(float z) const { return expf(z - largest) / sum; }
  __device__ float loss(float z) const { return largest - z + logf(sum); }
};

// A row's loss, as a sum over its columns.
struct RowLoss {
  Criterion criterion;
  int classes;
  int label;
  Softmax softmax;

  __device__ RowLoss(Criterion criterion, const float* z, int classes, int label)
      : criterion(criterion), classes(classes), label(label), softmax(z, classes) {}

  __device__ float part(int c, float z) const {
    const float target = criterion.target(c == label, classes);
    if (criterion.kind == Criterion::mse) return (z - target) * (z - target) / classes;
    return target * softmax.loss(z);
  }

  __device__ float gradient(int c, float z) const {
    const float target = criterion.target(c == label, classes);
    if (criterion.kind == Criterion::mse) return 2 * (z - target) / classes;
    return softmax.probability(z) - target;
  }
};

// One row's gradient; dz may be z. Returns the part of the loss that lies in this lane's columns:
// no lane reads a column that another writes.
__device__ float row_backward(Criterion criterion, const float* z, int classes, int label,
                              float scale, float* dz) {
  const RowLoss row(criterion, z, classes, label);
  float loss = 0;
  for (int c = lane(); c < classes; c += kLanes) {
    loss += row.part(c, z[c]);
    dz[c] = scale * row.gradient(c, z[c]);
  }
  return loss;
}

// Sends the sums of dy's 32 columns from `first` on to the bias's sink.
__device__ void columns_backward(const LinearParams& layer, Matrix y, Matrix dy, int first,
                                 const GradientTarget& target) {
  const int c = first + lane();
  float sum = 0;
  for (int r = warp(); c < dy.cols && r < dy.rows; r += kWarps) {
    if (layer.relu && !(y[r][c] > 0)) dy[r][c] = 0;
    sum += dy[r][c];
  }
  sum = sum_over_warps(sum);
  if (warp() == 0 && c < dy.cols) {
    target.bias[0][c] = (target.keep ? target.bias[0][c] : 0) + target.scale * sum;
  }
}

// cuBLAS reads these when it runs, so that the learning rate is not frozen into a graph.
__device__ void set_alpha_and_beta(const GradientTarget& target, Scratch* scratch) {
  if (blockIdx.x > 0 || threadIdx.x > 0) return;
  scratch->alpha = target.scale;
  scratch->beta = target.keep ? 1 : 0;
}

// Blocks cannot wait for each other. Each leaves its part, and total_kernel adds them in order.
__device__ void leave_block_score(double loss, int correct, Scratch* scratch) {
  loss = warp_sum(sum_over_warps(loss));
  correct = warp_sum(sum_over_warps(correct));
  if (threadIdx.x == 0) scratch->block_scores[blockIdx.x] = {loss, static_cast<double>(correct)};
}

// A block for every 32 columns.
__global__ void __launch_bounds__(kThreads)
    bias_backward_kernel(LinearParams layer, Matrix y, Matrix dy, GradientSink sink,
                         Scratch* scratch) {
  const GradientTarget target(layer, sink);
  columns_backward(layer, y, dy, blockIdx.x * kLanes, target);
  set_alpha_and_beta(target, scratch);
}

// The 1 asks room for only one block at a time. Made to fit two, a RowLoss would spill registers.
__global__ void __launch_bounds__(kThreads, 1)
    loss_kernel(Criterion criterion, Matrix logits, const int32_t* labels, float scale,
                Matrix dlogits, Scratch* scratch) {
  float loss = 0;
  for (int r = blockIdx.x * kWarps + warp(); r < logits.rows; r += gridDim.x * kWarps) {
    loss += row_backward(criterion, logits[r], logits.cols, labels[r], scale, dlogits[r]);
  }
  leave_block_score(loss, 0, scratch);
}

__global__ void __launch_bounds__(kThreads, 1)
    score_kernel(Criterion criterion, Matrix logits, const int32_t* labels, Scratch* scratch) {
  double loss = 0;
  int correct = 0;
  for (int r = blockIdx.x * kWarps + warp(); r < logits.rows; r += gridDim.x * kWarps) {
    const float* z = logits[r];
    const RowLoss row(criterion, z, logits.cols, labels[r]);
    for (int c = lane(); c < logits.cols; c += kLanes) loss += row.part(c, z[c]);
    int answer = INT_MAX;  // the first of the largest, as PyTorch's argmax has it
    for (int c = lane(); c < logits.cols && answer == INT_MAX; c += kLanes) {
      if (z[c] == row.softmax.largest) answer = c;
    }
    answer = across_warp(answer, [](int a, int b) { return a < b ? a : b; });
    if (lane() == 0 && answer == labels[r]) correct += 1;
  }
  leave_block_score(loss, correct, scratch);
}

// One warp. Adds the blocks' parts to *loss or *total, whichever is not null.
__global__ void total_kernel(const Scratch* scratch, int blocks, float* loss, Score* total) {
  Score sum;
  for (int b = lane(); b < blocks; b += kLanes) {
    sum.loss_sum += scratch->block_scores[b].loss_sum;
    sum.correct += scratch->block_scores[b].correct;
  }
  sum = {warp_sum(sum.loss_sum), warp_sum(sum.correct)};
  if (lane() > 0) return;
  if (loss != nullptr) *loss += static_cast<float>(sum.loss_sum);
  if (total != nullptr) *total = {total->loss_sum + sum.loss_sum, total->correct + sum.correct};
}

// One block.
__global__ void __launch_bounds__(kThreads, 1)
    head_kernel(Criterion criterion, LinearParams layer, Matrix logits, const int32_t* labels,
                float scale, GradientSink sink, float* loss, Scratch* scratch) {
  float own_loss = 0;
  for (int r = warp(); r < logits.rows; r += kWarps) {
    for (int c = lane(); c < logits.cols; c += kLanes) logits[r][c] += layer.bias[0][c];
    own_loss += row_backward(criterion, logits[r], logits.cols, labels[r], scale, logits[r]);
  }
  // Its barriers also keep the bias from changing while another warp still reads it.
  const float block_loss = warp_sum(sum_over_warps(own_loss));
  if (threadIdx.x == 0) *loss += block_loss;

  const GradientTarget target(layer, sink);
  for (int first = 0; first < logits.cols; first += kLanes) {
    columns_backward(layer, logits, logits, first, target);
  }
  set_alpha_and_beta(target, scratch);
}

// Threads take four gradients at a time, and each block leaves its part of the squared norm.
__global__ void __launch_bounds__(kThreads)
    squares_kernel(const float* gradients, size_t size, Scratch* scratch) {
  double sum = 0;
  for (size_t i = 4 * (blockIdx.x * kThreads + threadIdx.x); i < size;
       i += 4 * gridDim.x * kThreads) {
    const float4 g = four_at(gradients + i);
    sum += g.x * g.x + g.y * g.y + g.z * g.z + g.w * g.w;
  }
  sum = warp_sum(sum_over_warps(sum));
  if (threadIdx.x == 0) scratch->block_squares[blockIdx.x] = sum;
}

// On the same grid. Every warp adds the parts up for itself, which saves a kernel in between.
__global__ void __launch_bounds__(kThreads)
    clip_kernel(float* gradients, size_t size, float max_norm, const Scratch* scratch) {
  double sum = 0;
  for (unsigned b = lane(); b < gridDim.x; b += kLanes) sum += scratch->block_squares[b];
  const float factor = clip_factor(max_norm, warp_sum(sum));
  if (factor >= 1) return;
  for (size_t i = 4 * (blockIdx.x * kThreads + threadIdx.x); i < size;
       i += 4 * gridDim.x * kThreads) {
    float4& g = four_at(gradients + i);
    g = {g.x * factor, g.y * factor, g.z * factor, g.w * factor};
  }
}

}  // namespace

void bias_backward(cudaStream_t stream, const LinearParams& layer, Matrix y, Matrix dy,
                   GradientSink sink, Scratch* scratch) {
  launch(bias_backward_kernel, blocks_for(dy.cols, kLanes), kThreads, stream, layer, y, dy, sink,
         scratch);
}

void loss_backward(cudaStream_t stream, Criterion criterion, Matrix logits, const int32_t* labels,
                   float scale, Matrix dlogits, float* loss, Scratch* scratch) {
  const unsigned blocks = blocks_for(logits.rows, kWarps, Scratch::kBlocks);
  launch(loss_kernel, blocks, kThreads, stream, criterion, logits, labels, scale, dlogits, scratch);
  launch(total_kernel, 1, kLanes, stream, scratch, blocks, loss, nullptr);
}

void score(cudaStream_t stream, Criterion criterion, Matrix logits, const int32_t* labels,
           Score* total, Scratch* scratch) {
  const unsigned blocks = blocks_for(logits.rows, kWarps, Scratch::kBlocks);
  launch(score_kernel, blocks, kThreads, stream, criterion, logits, labels, scratch);
  launch(total_kernel, 1, kLanes, stream, scratch, blocks, nullptr, total);
}

void clip(cudaStream_t stream, float* gradients, size_t size, float max_norm, Scratch* scratch) {
  const unsigned blocks = blocks_for(size / 4, kThreads, Scratch::kBlocks);
  launch(squares_kernel, blocks, kThreads, stream, gradients, size, scratch);
  launch(clip_kernel, blocks, kThreads, stream, gradients, size, max_norm, scratch);
}

void head(cudaStream_t stream, Criterion criterion, const LinearParams& layer, Matrix logits,
          const int32_t* labels, float scale, GradientSink sink, float* loss, Scratch* scratch) {
  launch(head_kernel, 1, kThreads, stream, criterion, layer, logits, labels, scale, sink, loss,
         scratch);
}

}  // namespace ddp::cuda
