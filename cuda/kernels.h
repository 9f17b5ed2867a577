// The kernels, as functions that queue them on a stream. Backend's operations of the same names say
// what they compute. Every sum has one fixed order, so runs repeat bit for bit.
#pragma once

#include "cuda/runtime.h"
#include "nn/arithmetic.h"

namespace ddp::cuda {

// Device memory in which a block leaves something for another, or a kernel for the next.
struct Scratch {
  // Eight blocks for each of an H100's 132 multiprocessors keep its memory busy. The figure is the
  // same on every GPU, since it decides the order of sums.
  static constexpr int kFullGrid = 8 * 132;
  static constexpr int kParts = 64 * kFullGrid;

  alignas(16) float parts[kParts];
  alignas(16) float norm_means[2 * 8192];  // for up to so many channels
  Score block_scores[kFullGrid];
  double block_sums[kFullGrid];
  unsigned blocks_done[kFullGrid];  // zero between kernels
  float clip_factor;
  float alpha;  // of the product that goes into a sink: -lr to descend, else 1
  float beta;   // 0 to overwrite, else 1
};

// elementwise.cu
void gather(cudaStream_t stream, const Batch& batch, Matrix x, int32_t* labels);
void add_bias(cudaStream_t stream, const LinearParams& layer, Matrix y);
void dropout(cudaStream_t stream, const Dropout& dropout, const Batch& batch, Matrix x);
void update(cudaStream_t stream, const UpdateRule& rule, const UpdateArrays& arrays,
            const StepState* state);
void advance(cudaStream_t stream, const Schedule& schedule, StepState* state, int samples,
             float* loss);

// Does nothing. Returns the launch's status, which tells whether the build has code for the GPU.
cudaError_t probe(cudaStream_t stream);

// reductions.cu
// Takes dy back through the ReLU, sends the bias's gradient to the sink, and sets alpha and beta.
void bias_backward(cudaStream_t stream, const LinearParams& layer, Matrix y, Matrix dy,
                   GradientSink sink, Scratch* scratch);
void loss_backward(cudaStream_t stream, Criterion criterion, Matrix logits, const int32_t* labels,
                   float scale, Matrix dlogits, float* loss, Scratch* scratch);
void score(cudaStream_t stream, Criterion criterion, Matrix logits, const int32_t* labels,
           Score* total, Scratch* scratch);
void clip(cudaStream_t stream, float* gradients, size_t size, float max_norm, Scratch* scratch);

// add_bias, loss_backward and bias_backward in place, as one launch: for few classes, starting a
// kernel takes longer than running it.
constexpr int kMostHeadClasses = 256;
void head(cudaStream_t stream, Criterion criterion, const LinearParams& layer, Matrix logits,
          const int32_t* labels, float scale, GradientSink sink, float* loss, Scratch* scratch);

}  // namespace ddp::cuda
