// cuda/libraries.cpp against NVIDIA's real libraries, with the calls that need no GPU. A library
// loads once, so each test needs a process of its own, as ctest gives it.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <dlfcn.h>
#ifdef DDP_CUDNN_DIR
#include <cudnn.h>
#endif
#include <nccl.h>

#include "cuda/convolver.h"
#include "cuda/libraries.h"
#include "cuda/matmul_plan.h"
#include "cuda/nccl_communicator.h"
#include "support/process.h"

namespace ddp {
namespace {

bool is_loaded(const std::string& library) {
  return dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr;
}

TEST(Loader, TheExecutableNeedsNoneOfNvidiasLibraries) {
  const std::string needed = Process({"ldd", DDP_PROGRAM}, ".").wait().out;
  EXPECT_THAT(needed, testing::HasSubstr("libc.so"));
  EXPECT_THAT(needed, testing::Not(testing::ContainsRegex("lib(cuda|cublas|cudnn|nccl)")));
}

TEST(Loader, FindsCublasAtFirstUse) {
  const std::string library = fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR);
  EXPECT_FALSE(is_loaded(library));
  EXPECT_THAT(cublasGetStatusString(CUBLAS_STATUS_ALLOC_FAILED), testing::HasSubstr("allocation"));
  EXPECT_TRUE(is_loaded(library));
  int major = 0;
  EXPECT_EQ(cublasGetProperty(MAJOR_VERSION, &major), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(major, CUBLAS_VER_MAJOR);
  const std::vector without_a_handle{
      cublasDestroy(nullptr), cublasSetStream(nullptr, nullptr),
      cublasSetWorkspace(nullptr, nullptr, 0),
      cublasSetPointerMode(nullptr, CUBLAS_POINTER_MODE_HOST),
      cublasGemmEx(nullptr, CUBLAS_OP_N, CUBLAS_OP_N, 1, 1, 1, nullptr, nullptr, CUDA_R_32F, 1,
                   nullptr, CUDA_R_32F, 1, nullptr, nullptr, CUDA_R_32F, 1, CUBLAS_COMPUTE_32F,
                   CUBLAS_GEMM_DEFAULT)};
  EXPECT_THAT(without_a_handle, testing::Each(CUBLAS_STATUS_NOT_INITIALIZED));
}

// The library checks each attribute's size. Without a handle its heuristic offers nothing.
TEST(Loader, FindsCublasLtWhichTakesOurDescriptions) {
  for (const Tensor::Type type : {Tensor::f32, Tensor::bf16}) {
    const cuda::Matmul product{.a = {Tensor(nullptr, {96, 128}, type)},
                               .b = transposed(Tensor(nullptr, {64, 128}, type)),
                               .c = {nullptr, {96, 64}, type},
                               .bias = {nullptr, {64}, type}};
    EXPECT_THAT(cuda::plan_matmul(nullptr, nullptr, nullptr, product, CUBLAS_COMPUTE_32F),
                testing::IsEmpty());
  }
  const cublasLtMatmulAlgo_t algorithm{};
  int32_t splits = -1;
  EXPECT_EQ(cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                 &splits, sizeof splits, nullptr),
            CUBLAS_STATUS_SUCCESS);
}

#ifdef DDP_CUDNN_DIR
TEST(Loader, FindsCudnnAtFirstUse) {
  EXPECT_FALSE(is_loaded(fmt::format("libcudnn.so.{}", CUDNN_MAJOR)));
  EXPECT_THAT(cuda::require_cudnn(),
              testing::MatchesRegex(
                  fmt::format(R"(cuDNN {0}\.[0-9.]+ from /.*/libcudnn\.so\.{0})", CUDNN_MAJOR)));
  EXPECT_NE(cudnnBackendExecute(nullptr, nullptr, nullptr), CUDNN_STATUS_SUCCESS);
  EXPECT_THAT(cudnnGetErrorString(CUDNN_STATUS_BAD_PARAM), testing::HasSubstr("BAD_PARAM"));
}
#endif

TEST(Loader, FindsNcclAtFirstUse) {
  EXPECT_FALSE(is_loaded("libnccl.so.2"));
  int version = 0;
  EXPECT_EQ(ncclGetVersion(&version), ncclSuccess);
  EXPECT_GE(version, NCCL_VERSION(2, 14, 0));
  EXPECT_THAT(ncclGetErrorString(ncclInvalidUsage), testing::HasSubstr("invalid usage"));
  ncclResult_t state = ncclSuccess;
  EXPECT_EQ(ncclCommGetAsyncError(nullptr, &state), ncclInvalidArgument);
  for (const auto end : {ncclCommFinalize, ncclCommAbort, ncclCommDestroy}) {
    EXPECT_EQ(end(nullptr), ncclSuccess);
  }
}

// This program's search path has an old copy, so the loader takes that one for the bare name.
TEST(Loader, TakesTheBuildsCopyBeforeTheSystems) {
  unsetenv("LD_LIBRARY_PATH");
  EXPECT_EQ(cuda::loaded_file(cuda::Library::nccl), DDP_NCCL_DIR "/libnccl.so.2");
}

TEST(Loader, TakesTheUsersCopyFirstAndNamesItIfItIsTooOld) {
  setenv("LD_LIBRARY_PATH", ("/nowhere::" + fs::path(DDP_OLD_NCCL).parent_path().string()).c_str(),
         1);
  EXPECT_THAT(
      cuda::require_nccl,
      testing::ThrowsMessage<Error>(testing::StartsWith(DDP_OLD_NCCL " is older than NCCL 2.14")));
}

}  // namespace
}  // namespace ddp
