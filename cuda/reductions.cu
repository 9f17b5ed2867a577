// Kernels that sum: along rows for the loss, down columns for the bias's gradient, and over all
// gradients for their norm.
#include <climits>
#include <cmath>

#include "cuda/column_sums.cuh"
#include "cuda/each.cuh"

namespace ddp::cuda {
namespace {

// For the loss, a warp takes a row and its lanes take the columns, so that accesses coalesce. Rows
// are short, so two blocks a multiprocessor will do, and leave the last one less to add up.
constexpr int kWarps = kThreads / kLanes;
constexpr int kMostRowBlocks = Scratch::kFullGrid / 4;
static_assert(kMostRowBlocks * kMostHeadClasses <= Scratch::kParts);

__device__ int lane() { return threadIdx.x % kLanes; }
__device__ int warp() { return threadIdx.x / kLanes; }
__device__ int first_row() { return blockIdx.x * kWarps + warp(); }
__device__ int row_step() { return gridDim.x * kWarps; }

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
__device__ double sum_over_block(double value) {
  value = sum_over_warps(value);
  return warp() == 0 ? warp_sum(value) : 0;
}

__device__ Score sum_over_block(Score own) {
  return {sum_over_block(own.loss_sum), sum_over_block(own.correct)};
}

__device__ Score operator+(Score a, Score b) {
  return {a.loss_sum + b.loss_sum, a.correct + b.correct};
}

// The sum of all threads' values over the grid. Returns false in all blocks but the last to come,
// whose thread 0 then has it in `value`.
template <class T>
__device__ bool sum_over_grid(T& value, T* parts, Scratch* scratch) {
  value = sum_over_block(value);
  if (threadIdx.x == 0) parts[blockIdx.x] = value;
  if (!is_last_block(scratch->blocks_done, gridDim.x)) return false;
  value = {};
  for (unsigned b = threadIdx.x; b < gridDim.x; b += kThreads) value = value + parts[b];
  value = sum_over_block(value);
  return true;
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

// Takes dy through the ReLU, and sends the sums of its columns to the sink.
struct BiasGradient {
  LinearParams layer;
  const float* y;
  float* dy;
  GradientSink sink;
  Scratch* scratch;

  __device__ void add(int i, int /*c*/, Four& sum, Four& /*unused*/) const {
    Four gradient = four(dy + i);
    if (layer.relu) four(dy + i) = gradient = relu_backward(four(y + i), gradient);
    sum += gradient;
  }

  __device__ void finish(int c, float sum, float /*unused*/) const {
    const GradientTarget target(layer, sink);
    target.bias[0][c] = (target.keep ? target.bias[0][c] : 0) + target.scale * sum;
    if (c > 0) return;
    // cuBLAS reads these when it runs, so that the learning rate is not frozen into a graph.
    scratch->alpha = target.scale;
    scratch->beta = target.keep ? 1 : 0;
  }
};

__global__ void loss_kernel(Criterion criterion, Matrix logits, const int32_t* labels, float scale,
                            Matrix dlogits, float* loss, Scratch* scratch) {
  double sum = 0;
  for (int r = first_row(); r < logits.rows; r += row_step()) {
    sum += row_backward(criterion, logits[r], logits.cols, labels[r], scale, dlogits[r]);
  }
  if (sum_over_grid(sum, scratch->block_sums, scratch) && threadIdx.x == 0) {
    *loss += static_cast<float>(sum);
  }
}

__global__ void score_kernel(Criterion criterion, Matrix logits, const int32_t* labels,
                             Score* total, Scratch* scratch) {
  Score own;
  for (int r = first_row(); r < logits.rows; r += row_step()) {
    const float* z = logits[r];
    const RowLoss row(criterion, z, logits.cols, labels[r]);
    for (int c = lane(); c < logits.cols; c += kLanes) own.loss_sum += row.part(c, z[c]);
    int answer = INT_MAX;  // the first of the largest, as PyTorch's argmax has it
    for (int c = lane(); c < logits.cols && answer == INT_MAX; c += kLanes) {
      if (z[c] == row.softmax.largest) answer = c;
    }
    answer = across_warp(answer, [](int a, int b) { return a < b ? a : b; });
    if (lane() == 0 && answer == labels[r]) own.correct += 1;
  }
  if (sum_over_grid(own, scratch->block_scores, scratch) && threadIdx.x == 0) *total = *total + own;
}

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

// The bias changes in the last block alone, when all others have read it.
__global__ void head_kernel(Criterion criterion, LinearParams layer, Matrix logits,
                            const int32_t* labels, float scale, GradientSink sink, float* loss,
                            Scratch* scratch) {
  const int classes = logits.cols;
  double own_loss = 0;
  for (int r = first_row(); r < logits.rows; r += row_step()) {
    for (int c = lane(); c < classes; c += kLanes) logits[r][c] += layer.bias[0][c];
    own_loss += row_backward(criterion, logits[r], classes, labels[r], scale, logits[r]);
  }
  float* parts = scratch->parts;  // (blocks, classes)
  sum_rows(logits.data, row_stride(classes), logits.rows, classes, first_row(), row_step(),
           [&](int c, float sum) { parts[blockIdx.x * classes + c] = sum; });
  if (!sum_over_grid(own_loss, scratch->block_sums, scratch)) return;
  if (threadIdx.x == 0) *loss += static_cast<float>(own_loss);
  const BiasGradient bias{layer, nullptr, nullptr, sink, scratch};
  sum_rows(parts, classes, gridDim.x, classes, warp(), kWarps,
           [&](int c, float sum) { bias.finish(c, sum, 0); });
}

__global__ void clip_factor_kernel(const float* gradients, size_t size, float max_norm,
                                   Scratch* scratch) {
  double sum = 0;
  for (size_t i = 4 * (blockIdx.x * kThreads + threadIdx.x); i < size;
       i += 4 * gridDim.x * kThreads) {
    const Four g = four(gradients + i);
    sum += g[0] * g[0] + g[1] * g[1] + g[2] * g[2] + g[3] * g[3];
  }
  if (sum_over_grid(sum, scratch->block_sums, scratch) && threadIdx.x == 0) {
    scratch->clip_factor = clip_factor(max_norm, sum);
  }
}

struct Clip {
  float* gradients;
  const Scratch* scratch;

  __device__ void operator()(int i) const {
    const float factor = scratch->clip_factor;
    if (factor >= 1) return;
    Four g = four(gradients + i);
    for (int k = 0; k < 4; ++k) g[k] *= factor;
    four(gradients + i) = g;
  }
};

unsigned row_blocks(Matrix logits) { return blocks_for(logits.rows, kWarps, kMostRowBlocks); }

}  // namespace

void bias_backward(cudaStream_t stream, const LinearParams& layer, Matrix y, Matrix dy,
                   GradientSink sink, Scratch* scratch) {
  sum_columns(stream, dy.rows, row_stride(dy.cols),
              BiasGradient{layer, y.data, dy.data, sink, scratch}, scratch);
}

void loss_backward(cudaStream_t stream, Criterion criterion, Matrix logits, const int32_t* labels,
                   float scale, Matrix dlogits, float* loss, Scratch* scratch) {
  launch(loss_kernel, row_blocks(logits), kThreads, stream, criterion, logits, labels, scale,
         dlogits, loss, scratch);
}

void score(cudaStream_t stream, Criterion criterion, Matrix logits, const int32_t* labels,
           Score* total, Scratch* scratch) {
  launch(score_kernel, row_blocks(logits), kThreads, stream, criterion, logits, labels, total,
         scratch);
}

void clip(cudaStream_t stream, float* gradients, size_t size, float max_norm, Scratch* scratch) {
  launch(clip_factor_kernel, blocks_for(size / 4, kThreads, Scratch::kFullGrid), kThreads, stream,
         gradients, size, max_norm, scratch);
  for_each(stream, size, 4, Clip{gradients, scratch});
}

void head(cudaStream_t stream, Criterion criterion, const LinearParams& layer, Matrix logits,
          const int32_t* labels, float scale, GradientSink sink, float* loss, Scratch* scratch) {
  launch(head_kernel, row_blocks(logits), kThreads, stream, criterion, layer, logits, labels, scale,
         sink, loss, scratch);
}

}  // namespace ddp::cuda
