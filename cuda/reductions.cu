// Kernels that sum: along rows for the softmax, and down columns for the bias's gradient. A block
// is 32 warps. A warp takes a row and its lanes take the columns, so that all accesses coalesce.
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
  __device__ float loss(float z_of_label) const { return largest - z_of_label + logf(sum); }
};

// One row's gradient; dz may be z. Returns the loss in the lane that has the label's column, and
// zero in the others: no lane reads a column that another writes.
__device__ float row_cross_entropy(const float* z, int classes, int label, float scale, float* dz) {
  const Softmax softmax(z, classes);
  float loss = 0;
  for (int c = lane(); c < classes; c += kLanes) {
    if (c == label) loss = softmax.loss(z[c]);
    dz[c] = scale * (softmax.probability(z[c]) - (c == label ? 1 : 0));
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

__global__ void __launch_bounds__(kThreads)
    cross_entropy_kernel(Matrix logits, const int32_t* labels, float scale, Matrix dlogits,
                         Scratch* scratch) {
  float loss = 0;
  for (int r = blockIdx.x * kWarps + warp(); r < logits.rows; r += gridDim.x * kWarps) {
    loss += row_cross_entropy(logits[r], logits.cols, labels[r], scale, dlogits[r]);
  }
  leave_block_score(loss, 0, scratch);
}

__global__ void __launch_bounds__(kThreads)
    score_kernel(Matrix logits, const int32_t* labels, Scratch* scratch) {
  double loss = 0;
  int correct = 0;
  for (int r = blockIdx.x * kWarps + warp(); r < logits.rows; r += gridDim.x * kWarps) {
    const float* z = logits[r];
    const Softmax softmax(z, logits.cols);
    int answer = INT_MAX;  // the first of the largest, as PyTorch's argmax has it
    for (int c = lane(); c < logits.cols && answer == INT_MAX; c += kLanes) {
      if (z[c] == softmax.largest) answer = c;
    }
    answer = across_warp(answer, [](int a, int b) { return a < b ? a : b; });
    if (lane() == 0) {
      loss += softmax.loss(z[labels[r]]);
      correct += answer == labels[r] ? 1 : 0;
    }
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
__global__ void __launch_bounds__(kThreads)
    head_kernel(LinearParams layer, Matrix logits, const int32_t* labels, float scale,
                GradientSink sink, float* loss, Scratch* scratch) {
  float own_loss = 0;
  for (int r = warp(); r < logits.rows; r += kWarps) {
    for (int c = lane(); c < logits.cols; c += kLanes) logits[r][c] += layer.bias[0][c];
    own_loss += row_cross_entropy(logits[r], logits.cols, labels[r], scale, logits[r]);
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

}  // namespace

void bias_backward(cudaStream_t stream, const LinearParams& layer, Matrix y, Matrix dy,
                   GradientSink sink, Scratch* scratch) {
  launch(bias_backward_kernel, blocks_for(dy.cols, kLanes), kThreads, stream, layer, y, dy, sink,
         scratch);
}

void cross_entropy(cudaStream_t stream, Matrix logits, const int32_t* labels, float scale,
                   Matrix dlogits, float* loss, Scratch* scratch) {
  const unsigned blocks = blocks_for(logits.rows, kWarps, Scratch::kBlocks);
  launch(cross_entropy_kernel, blocks, kThreads, stream, logits, labels, scale, dlogits, scratch);
  launch(total_kernel, 1, kLanes, stream, scratch, blocks, loss, nullptr);
}

void score(cudaStream_t stream, Matrix logits, const int32_t* labels, Score* total,
           Scratch* scratch) {
  const unsigned blocks = blocks_for(logits.rows, kWarps, Scratch::kBlocks);
  launch(score_kernel, blocks, kThreads, stream, logits, labels, scratch);
  launch(total_kernel, 1, kLanes, stream, scratch, blocks, nullptr, total);
}

void head(cudaStream_t stream, const LinearParams& layer, Matrix logits, const int32_t* labels,
          float scale, GradientSink sink, float* loss, Scratch* scratch) {
  launch(head_kernel, 1, kThreads, stream, layer, logits, labels, scale, sink, loss, scratch);
}

}  // namespace ddp::cuda
