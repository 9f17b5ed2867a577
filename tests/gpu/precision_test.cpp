#include <cfloat>

#include "ops/gpu.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

// cuBLAS is allowed to round the factors, not obliged to. So this has no lower bound.
TEST(Gpu, ProductsStayWithinTheRoundingOfTheirFactors) {
  const std::string problem = inspect_gpus(0, 1).problem;
  if (!problem.empty()) GTEST_SKIP() << problem;
  constexpr int kRows = 64;
  constexpr int kIn = 48;
  constexpr int kOut = 40;
  // A whole unit of the last place that is kept, since tensor cores may truncate.
  for (const auto& [precision, unit] :
       {std::pair(Precision::fp32, 0.0), std::pair(Precision::tf32, 0x1p-10),
        std::pair(Precision::bf16, 0x1p-7)}) {
    std::unique_ptr<Backend> backend;
    try {
      backend = make_gpu_backend(0, precision, /*fuse=*/true);
    } catch (const Error& error) {
      if (error.status != Status::bad_input) throw;
      GTEST_SKIP() << error.what();
    }
    Bench bench(*backend);
    const Tensor x = bench.tensor({kRows, kIn});
    const Tensor y = bench.tensor({kRows, kOut});
    const Linear layer{x, bench.tensor({kOut, kIn}), bench.tensor({kOut}, /*bound=*/0), y};
    bench.run(layer, kOnGpu);

    const std::vector<float> xs = bench.get(x);
    const std::vector<float> weights = bench.get(layer.weight);
    const std::vector<float> ys = bench.get(y);
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kOut; ++c) {
        double exact = 0;
        double magnitude = 0;
        for (int i = 0; i < kIn; ++i) {
          const double term = double{xs[r * x.stride + i]} * weights[c * x.stride + i];
          exact += term;
          magnitude += std::abs(term);
        }
        ASSERT_NEAR(ys[r * y.stride + c], exact,
                    (2 * unit + unit * unit + kIn * FLT_EPSILON) * magnitude)
            << "unit " << unit << ", row " << r << ", column " << c;
      }
    }
  }
}

}  // namespace
}  // namespace ddp
