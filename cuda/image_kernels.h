// The kernels for images, as functions that queue them. ImageOps says what they compute.
#pragma once

#include "cuda/kernels.h"
#include "nn/images/ops.h"

namespace ddp::cuda {

// images.cu
void gather(cudaStream_t stream, const Batch& batch, Augment augment, Images x, int32_t* labels);
void add_bias(cudaStream_t stream, const float* bias, Images y);
void bias_backward(cudaStream_t stream, Images dy, float* dbias, bool accumulate, Scratch* scratch);
void add(cudaStream_t stream, Images sum, const float* term);
void pool_forward(cudaStream_t stream, Window window, Images x, Images y, float* taps);
void pool_backward(cudaStream_t stream, Window window, Images dy, const float* taps, Images dx);
void average_forward(cudaStream_t stream, Images x, Images y);
void average_backward(cudaStream_t stream, Images dy, Images dx);
void flatten_forward(cudaStream_t stream, Images x, Matrix y);
void flatten_backward(cudaStream_t stream, Matrix dy, Images dx);

// The upper half of a float. Counts are multiples of 4.
using Bf16 = uint16_t;
void narrow(cudaStream_t stream, const float* from, size_t count, Bf16* to);
void widen(cudaStream_t stream, const Bf16* from, size_t count, bool keep, float* to);

// batch_norm.cu
void norm_forward(cudaStream_t stream, const NormParams& layer, Images x, const float* shortcut,
                  Images y, bool training, Scratch* scratch);
void norm_backward(cudaStream_t stream, const NormParams& layer, Images x, Images y, Images dy,
                   bool accumulate, Scratch* scratch);

}  // namespace ddp::cuda
