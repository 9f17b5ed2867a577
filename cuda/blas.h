#pragma once

#include <array>
#include <map>

#include "cuda/kernels.h"
#include "cuda/matmul_plan.h"
#include "engine/ops/gpu.h"

namespace ddp::cuda {

// Matrix products: by cuBLASLt where it has an algorithm, and else by cuBLAS, which is the plain
// form. Each takes at least one row.
class Blas {
 public:
  Blas(const Stream& stream, Precision precision, Scratch* scratch, Backend& memory)
      : stream_(stream), precision_(precision), scratch_(scratch), memory_(memory) {}

  // Loads cuBLAS, unless that is done. It takes 0.2 s, which a job with no product for it is
  // spared.
  void start();

  // It has kWorkspaceBytes, and the next product may overwrite them.
  void* workspace();

  // c = a b + (keep ? c : 0)
  void multiply(Operand a, Operand b, bool keep, Tensor c);

  // Returns false, and does nothing, if cuBLASLt does not take it.
  bool try_planned(const Matmul& product);

  // c = *alpha a b + *beta c, with alpha and beta in device memory unless `where` says otherwise
  void multiply(const float* alpha, Operand a, Operand b, const float* beta, Tensor c,
                cublasPointerMode_t where = CUBLAS_POINTER_MODE_DEVICE);

  void multiply(const BatchedMatmul& op);

  bool uses_plans = true;
  bool times_plans = false;  // which waits for the GPU, and so cannot be captured

 private:
  using PlanKey = std::array<std::array<int64_t, 6>, 4>;

  cublasComputeType_t arithmetic_for(const Tensor& operand) const;

  const Stream& stream_;
  Precision precision_;
  Scratch* scratch_;
  Backend& memory_;
  std::shared_ptr<void> workspace_;
  Owned<cublasHandle_t, cublasDestroy> handle_;
  std::map<PlanKey, std::vector<MatmulAlgorithm>> plans_;  // of which the first is taken
};

}  // namespace ddp::cuda
