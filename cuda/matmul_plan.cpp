#include "cuda/matmul_plan.h"

#include <cublasLt.h>

#include "cuda/kernels.h"

namespace ddp::cuda {
namespace {

using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

MatrixLayout layout_of(const Tensor& m) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, cuda_type_of(m), m.cols(), m.rows(), m.stride),
        "describing a matrix");
  return MatrixLayout(layout);
}

// cuBLASLt is column-major and sees each of our matrices transposed, so it is asked for
// c^T = b^T a^T: its A is our b, and its B our a.
class LtProduct {
 public:
  // A cuBLAS handle holds one of cuBLASLt, and may be cast to it.
  LtProduct(cublasHandle_t handle, const Matmul& product, cublasComputeType_t arithmetic)
      : handle_(reinterpret_cast<cublasLtHandle_t>(handle)),
        product_(product),
        a_(layout_of(product.a)),
        b_(layout_of(product.b)),
        c_(layout_of(product.c)) {
    cublasLtMatmulDesc_t made = nullptr;
    check(cublasLtMatmulDescCreate(&made, arithmetic, CUDA_R_32F), "describing a product");
    description_.reset(made);
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, operation_on(product.b));
    set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, operation_on(product.a));
    if (!product.bias) return;
    set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
    set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, cuda_type_of(product.bias));
  }

  // The heuristic fails, or finds none, for what cuBLASLt does not offer.
  std::vector<cublasLtMatmulAlgo_t> ask_heuristic() const {
    cublasLtMatmulPreference_t made = nullptr;
    check(cublasLtMatmulPreferenceCreate(&made), "planning a product");
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(made);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(made, name, &value, sizeof value),
            "planning a product");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
    // It does not see the matrices' addresses, and would assume 256.
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(product_.b));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(product_.a));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(product_.c));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(product_.c));

    constexpr int kMostAnswers = 8;
    cublasLtMatmulHeuristicResult_t answers[kMostAnswers];
    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, description_.get(), b_.get(), a_.get(), c_.get(),
                                       c_.get(), made, kMostAnswers, answers, &count);
    std::vector<cublasLtMatmulAlgo_t> algorithms(status == CUBLAS_STATUS_SUCCESS ? count : 0);
    for (size_t i = 0; i < algorithms.size(); ++i) algorithms[i] = answers[i].algo;
    return algorithms;
  }

  bool accepts(const cublasLtMatmulAlgo_t& algorithm) const {
    cublasLtMatmulHeuristicResult_t needs;
    return cublasLtMatmulAlgoCheck(handle_, description_.get(), b_.get(), a_.get(), c_.get(),
                                   c_.get(), &algorithm, &needs) == CUBLAS_STATUS_SUCCESS &&
           needs.workspaceSize <= kWorkspaceBytes;
  }

  void run(const Matmul& product, const cublasLtMatmulAlgo_t& algorithm, void* workspace,
           cudaStream_t stream) {
    if (product.bias) set<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias.data);
    const float alpha = 1;
    const float beta = product.keeps ? 1 : 0;
    check(cublasLtMatmul(handle_, description_.get(), &alpha, product.b.data, b_.get(),
                         product.a.data, a_.get(), &beta, product.c.data, c_.get(), product.c.data,
                         c_.get(), &algorithm, workspace, kWorkspaceBytes, stream),
          "multiplying");
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t name, T value) {
    check(cublasLtMatmulDescSetAttribute(description_.get(), name, &value, sizeof value),
          "describing a product");
  }

  cublasLtHandle_t handle_;
  Matmul product_;
  MatrixLayout a_, b_, c_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> description_;
};

int32_t splits_of(const cublasLtMatmulAlgo_t& algorithm) {
  int32_t splits = 0;
  check(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &splits,
                                             sizeof splits, nullptr),
        "planning a product");
  return splits;
}

}  // namespace

std::vector<MatmulAlgorithm> plan_matmul(cublasHandle_t handle, cudaStream_t stream,
                                         void* workspace, const Matmul& product,
                                         cublasComputeType_t arithmetic) {
  const auto planned = std::make_shared<LtProduct>(handle, product, arithmetic);
  std::vector<cublasLtMatmulAlgo_t> answers = planned->ask_heuristic();
  // With a bias, the heuristic leaves out kernels that can add one and are up to a sixth faster.
  // It names them for the plain product.
  if (product.bias && !answers.empty()) {
    const LtProduct plain(handle, {product.a, product.b, product.c}, arithmetic);
    for (const cublasLtMatmulAlgo_t& answer : plain.ask_heuristic()) {
      if (planned->accepts(answer)) answers.push_back(answer);
    }
  }
  std::vector<MatmulAlgorithm> algorithms;
  for (const cublasLtMatmulAlgo_t& answer : answers) {
    if (splits_of(answer) != splits_of(answers.front())) continue;
    algorithms.emplace_back(
        [=](const Matmul& own) { planned->run(own, answer, workspace, stream); });
  }
  return algorithms;
}

}  // namespace ddp::cuda
