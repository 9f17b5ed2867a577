// Takes the place of the real cuda/matmul_plan.cpp, and of cuBLASLt behind it.
#include "cuda/matmul_plan.h"

#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

namespace ddp::cuda {
namespace {

// A product that keeps this rounds once, as one with a bias epilogue does.
void fill_with_bias(cudaStream_t stream, const Tensor& c, const Tensor& bias) {
  if (bias.type != c.type) emulator::fault("a bias must have the type of the result");
  emulator::enqueue(stream, "bias epilogue", [=] {
    emulator::touch(c.data, c.bytes());
    emulator::touch(bias.data, bias.bytes());
    for (int r = 0; r < c.rows(); ++r) {
      for (int col = 0; col < c.cols(); ++col) c.set(r, col, bias.at(0, col));
    }
    return true;
  });
}

}  // namespace

// The second algorithm is far faster, and gives other bits: it leaves most of the sum out.
std::vector<MatmulAlgorithm> plan_matmul(cublasHandle_t handle, cudaStream_t stream,
                                         void* /*workspace*/, const Matmul& planned,
                                         cublasComputeType_t arithmetic) {
  const auto with_terms = [=](int terms) -> MatmulAlgorithm {
    return [=](const Matmul& product) {
      const auto& [a, b, c, keeps, bias] = product;
      if (alignment_of(a) < alignment_of(planned.a) || alignment_of(b) < alignment_of(planned.b) ||
          alignment_of(c) < alignment_of(planned.c))
        emulator::fault("a matrix is less aligned than its algorithm was told");
      if (planned.bias) fill_with_bias(stream, c, bias);
      const float alpha = emulator::has_defect("wrong-tuned-kernels") ? 1.5F : 1;
      const float beta = keeps || planned.bias ? 1 : 0;
      check(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST), "choosing its pointer mode");
      // All but the addresses is the plan's.
      check(cublasGemmEx(handle, operation_on(planned.b), operation_on(planned.a), planned.c.cols(),
                         static_cast<int>(planned.c.rows()), terms, &alpha,         //
                         b.data, cuda_type_of(planned.b), planned.b.stride,         //
                         a.data, cuda_type_of(planned.a), planned.a.stride, &beta,  //
                         c.data, cuda_type_of(planned.c), planned.c.stride, arithmetic,
                         CUBLAS_GEMM_DEFAULT),
            "multiplying");
    };
  };
  if (emulator::has_defect("no-matmul-algorithms")) return {};
  return {with_terms(planned.a.inner()), with_terms(1)};
}

}  // namespace ddp::cuda
