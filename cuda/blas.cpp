#include "cuda/blas.h"

#include "util/error.h"

namespace ddp::cuda {
namespace {

constexpr float kOne = 1;
constexpr float kZero = 0;

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw failure("cuBLAS failed while {}: {}. Check with nvidia-smi that the GPU has memory free.",
                doing, cublasGetStatusString(status));
}

// Matrices and sums stay fp32. Only the factors are rounded, on their way into the tensor cores.
cublasComputeType_t arithmetic_of(Precision precision) {
  if (precision == Precision::tf32) return CUBLAS_COMPUTE_32F_FAST_TF32;
  if (precision == Precision::bf16) return CUBLAS_COMPUTE_32F_FAST_16BF;
  return CUBLAS_COMPUTE_32F;
}

}  // namespace

Blas::Blas(const Stream& stream, Precision precision, std::shared_ptr<void> workspace)
    : workspace_(std::move(workspace)), arithmetic_(arithmetic_of(precision)) {
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle), "starting");
  handle_.reset(handle);
  // In this order: setting the stream discards the workspace.
  check(cublasSetStream(handle, stream.get()), "taking its stream");
  check(cublasSetWorkspace(handle, workspace_.get(), kWorkspaceBytes), "taking its workspace");
}

void Blas::multiply(Factor a, Factor b, bool keep, Tensor c) {
  multiply(&kOne, a, b, keep ? &kOne : &kZero, c, CUBLAS_POINTER_MODE_HOST);
}

// cuBLAS is column-major and sees each of our matrices transposed, so it is asked for
// c^T = b^T a^T: the same product with the factors swapped.
void Blas::multiply(const float* alpha, Factor a, Factor b, const float* beta, Tensor c,
                    cublasPointerMode_t where) {
  const auto on = [](Factor m) { return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  check(cublasSetPointerMode(handle_.get(), where), "choosing its pointer mode");
  check(cublasGemmEx(handle_.get(), on(b), on(a), c.cols(), static_cast<int>(c.rows()), a.inner(),
                     alpha,                               //
                     b.data, CUDA_R_32F, b.stride,        //
                     a.data, CUDA_R_32F, a.stride, beta,  //
                     c.data, CUDA_R_32F, c.stride, arithmetic_, CUBLAS_GEMM_DEFAULT),
        "multiplying");
}

}  // namespace ddp::cuda
