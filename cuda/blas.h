#pragma once

#include <cublas_v2.h>

#include "cuda/runtime.h"
#include "nn/backend.h"
#include "nn/gpu.h"

namespace ddp::cuda {

// A linear layer's three matrix products, by cuBLAS. Each takes at least one row.
class Blas {
 public:
  // Without a workspace of its own, cuBLAS may allocate within a step.
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  Blas(const Stream& stream, Precision precision, std::shared_ptr<void> workspace);

  // y (rows, out) = x (rows, in) weight^T
  void forward(Matrix x, Matrix weight, Matrix y);

  // dx (rows, in) = dy (rows, out) weight
  void input_gradient(Matrix dy, Matrix weight, Matrix dx);

  // target (out, in) = *alpha dy^T x + *beta target, with alpha and beta in device memory
  void weight_gradient(Matrix dy, Matrix x, const float* alpha, const float* beta, Matrix target);

 private:
  void multiply(Matrix a, cublasOperation_t on_a, Matrix b, cublasOperation_t on_b, Matrix c,
                cublasPointerMode_t where, const float* alpha, const float* beta);

  std::shared_ptr<void> workspace_;
  Owned<cublasHandle_t, cublasDestroy> handle_;
  cublasComputeType_t arithmetic_;
};

}  // namespace ddp::cuda
