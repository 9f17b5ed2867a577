// The kernels, as functions that queue them on a stream. Backend's operations of the same names say
// what they compute. No sum uses atomics, so each has one order and runs repeat bit for bit.
#pragma once

#include "cuda/runtime.h"
#include "nn/arithmetic.h"

namespace ddp::cuda {

// Device memory in which one kernel leaves something for the next.
struct Scratch {
  static constexpr int kBlocks = 256;
  Score block_scores[kBlocks];
  double block_squares[kBlocks];  // of the gradients
  float alpha;                    // of the product that goes into a sink: -lr to descend, else 1
  float beta;                     // 0 to overwrite, else 1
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

// add_bias, loss_backward and bias_backward in place, as one block: for a small batch, starting a
// kernel takes longer than running it.
void head(cudaStream_t stream, Criterion criterion, const LinearParams& layer, Matrix logits,
          const int32_t* labels, float scale, GradientSink sink, float* loss, Scratch* scratch);

}  // namespace ddp::cuda
