// Matrix products by cuBLASLt. The tests' emulator replaces matmul_plan.cpp.
#pragma once

#include <cublas_v2.h>

#include <functional>
#include <vector>

#include "engine/ops/linear.h"

namespace ddp::cuda {

// c = a b + bias + (keeps ? c : 0), with sums in fp32
struct Matmul {
  Operand a, b;
  Tensor c;
  bool keeps = false;
  Tensor bias{};  // optional: one row, of c's type
};

// Queues any product that has the shapes, types and alignments of the one it was planned for.
using MatmulAlgorithm = std::function<void(const Matmul&)>;

// The algorithms that cuBLASLt offers, if any. It expects the first to be fastest, and the others
// split the inner dimension as that one does. The workspace has kWorkspaceBytes.
std::vector<MatmulAlgorithm> plan_matmul(cublasHandle_t handle, cudaStream_t stream,
                                         void* workspace, const Matmul& product,
                                         cublasComputeType_t arithmetic);

// Throws, unless the call succeeded. `doing` continues "cuBLAS failed while".
void check(cublasStatus_t status, const char* doing);

inline cudaDataType cuda_type_of(const Tensor& m) {
  return m.type == Tensor::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}
inline cublasOperation_t operation_on(const Operand& m) {
  return m.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// The largest power of two up to 256 that divides its address.
inline uint32_t alignment_of(const Tensor& m) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(m.data) | 256;
  return address & -address;
}

}  // namespace ddp::cuda
