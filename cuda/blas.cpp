#include "cuda/blas.h"

#include "cuda/matmul_timing.h"
#include "engine/core/error.h"

namespace ddp::cuda {
namespace {

constexpr float kOne = 1;
constexpr float kZero = 0;

// Below so many multiply-adds, a product takes about as long as its launch with any algorithm.
constexpr double kLeastTimedWork = 1 << 24;

std::array<int64_t, 6> layout_key(const Tensor& m, bool flag) {
  return {m.rows(), m.cols(), m.stride, m.type, alignment_of(m), flag ? 1 : 0};
}

}  // namespace

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw failure("cuBLAS failed while {}: {}. Check with nvidia-smi that the GPU has memory free.",
                doing, cublasGetStatusString(status));
}

void Blas::start() {
  if (handle_) return;
  workspace_ = reserve(kWorkspaceBytes, advice::kSmallerBatch);
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle), "starting");
  handle_.reset(handle);
  // In this order: setting the stream discards the workspace.
  check(cublasSetStream(handle, stream_.get()), "taking its stream");
  check(cublasSetWorkspace(handle, workspace_.get(), kWorkspaceBytes), "taking its workspace");
}

void* Blas::workspace() {
  start();
  return workspace_.get();
}

void Blas::multiply(Operand a, Operand b, bool keep, Tensor c) {
  if (try_planned({a, b, c, keep})) return;
  multiply(&kOne, a, b, keep ? &kOne : &kZero, c, CUBLAS_POINTER_MODE_HOST);
}

bool Blas::try_planned(const Matmul& product) {
  if (!uses_plans) return false;
  start();
  const auto& [a, b, c, keeps, bias] = product;
  const auto [plan, is_new] =
      plans_.try_emplace({layout_key(a, a.transposed), layout_key(b, b.transposed),
                          layout_key(c, keeps), layout_key(bias, false)});
  std::vector<MatmulAlgorithm>& algorithms = plan->second;
  if (is_new)
    algorithms = plan_matmul(handle_.get(), stream_.get(), workspace(), product, arithmetic_for(a));
  if (algorithms.empty()) return false;

  // One that adds to its result can run only once.
  const double work = static_cast<double>(c.rows()) * c.cols() * a.inner();
  if (times_plans && algorithms.size() > 1 && !keeps && work >= kLeastTimedWork)
    algorithms = {fastest_of(algorithms, product, stream_, scratch_, memory_)};
  algorithms.front()(product);
  return true;
}

// cuBLAS is column-major and sees each of our matrices transposed, so it is asked for
// c^T = b^T a^T: the same product with the operands swapped.
void Blas::multiply(const float* alpha, Operand a, Operand b, const float* beta, Tensor c,
                    cublasPointerMode_t where) {
  start();
  check(cublasSetPointerMode(handle_.get(), where), "choosing its pointer mode");
  check(cublasGemmEx(handle_.get(), operation_on(b), operation_on(a), c.cols(),
                     static_cast<int>(c.rows()), a.inner(),
                     alpha,                                    //
                     b.data, cuda_type_of(b), b.stride,        //
                     a.data, cuda_type_of(a), a.stride, beta,  //
                     c.data, cuda_type_of(c), c.stride, arithmetic_for(a), CUBLAS_GEMM_DEFAULT),
        "multiplying");
}

void Blas::multiply(const BatchedMatmul& op) {
  const auto& [a, b, c, scale] = op;
  const auto sample = [](const Tensor& m) { return int64_t{m.area()} * m.stride; };
  start();
  check(cublasSetPointerMode(handle_.get(), CUBLAS_POINTER_MODE_HOST), "choosing its pointer mode");
  check(cublasGemmStridedBatchedEx(handle_.get(), operation_on(b), operation_on(a), c.cols(),
                                   c.area(), a.transposed ? a.area() : a.cols(), &scale,  //
                                   b.data, cuda_type_of(b), b.stride, sample(b),          //
                                   a.data, cuda_type_of(a), a.stride, sample(a), &kZero,  //
                                   c.data, cuda_type_of(c), c.stride, sample(c), c.count(),
                                   arithmetic_for(a), CUBLAS_GEMM_DEFAULT),
        "multiplying");
}

// Sums are always fp32. Operands in fp32 may be rounded on their way into the tensor cores.
cublasComputeType_t Blas::arithmetic_for(const Tensor& operand) const {
  const bool rounds = operand.type == Tensor::f32 && precision_ != Precision::fp32;
  return rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

}  // namespace ddp::cuda
