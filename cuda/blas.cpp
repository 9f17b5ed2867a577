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

void Blas::forward(Matrix x, Matrix weight, Matrix y) {
  multiply(x, CUBLAS_OP_N, weight, CUBLAS_OP_T, y, CUBLAS_POINTER_MODE_HOST, &kOne, &kZero);
}

void Blas::input_gradient(Matrix dy, Matrix weight, Matrix dx) {
  multiply(dy, CUBLAS_OP_N, weight, CUBLAS_OP_N, dx, CUBLAS_POINTER_MODE_HOST, &kOne, &kZero);
}

void Blas::weight_gradient(Matrix dy, Matrix x, const float* alpha, const float* beta,
                           Matrix target) {
  multiply(dy, CUBLAS_OP_T, x, CUBLAS_OP_N, target, CUBLAS_POINTER_MODE_DEVICE, alpha, beta);
}

// c = alpha a b + beta c. cuBLAS is column-major and sees each of our matrices transposed, so it is
// asked for c^T = b^T a^T: the same product with the factors swapped.
void Blas::multiply(Matrix a, cublasOperation_t on_a, Matrix b, cublasOperation_t on_b, Matrix c,
                    cublasPointerMode_t where, const float* alpha, const float* beta) {
  const int terms = on_a == CUBLAS_OP_N ? a.cols : a.rows;
  check(cublasSetPointerMode(handle_.get(), where), "choosing its pointer mode");
  check(cublasGemmEx(handle_.get(), on_b, on_a, c.cols, c.rows, terms, alpha,  //
                     b.data, CUDA_R_32F, row_stride(b.cols),                   //
                     a.data, CUDA_R_32F, row_stride(a.cols), beta,             //
                     c.data, CUDA_R_32F, row_stride(c.cols), arithmetic_, CUBLAS_GEMM_DEFAULT),
        "multiplying");
}

}  // namespace ddp::cuda
