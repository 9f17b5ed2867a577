// The backends of cuda/, on whatever this program is linked with: a real GPU, or the emulator.
#include "engine/ops/gpu.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

TEST(Gpu, IsThere) {
  const std::string problem = inspect_gpus(0, 1).problem;
  if (!problem.empty()) GTEST_SKIP() << "no operation is tested on a GPU: " << problem;
  EXPECT_EQ(make_gpu_backend(0, Precision::fp32, true)->device(), "cuda");
}

}  // namespace

std::vector<BackendCase> backends_under_test() {
  if (!inspect_gpus(0, 1).problem.empty()) return {};
  return {{"Cuda", [] { return make_gpu_backend(0, Precision::fp32, /*fuse=*/true); }}};
}

}  // namespace ddp
