// cuda/libraries.cpp against NVIDIA's real libraries, with the calls that need no GPU.
#include <cublas_v2.h>
#include <dlfcn.h>
#ifdef DDP_CUDNN_DIR
#include <cudnn.h>
#endif
#include <nccl.h>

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

#ifdef DDP_CUDNN_DIR
TEST(Loader, FindsCudnnAtFirstUse) {
  EXPECT_FALSE(is_loaded(fmt::format("libcudnn.so.{}", CUDNN_MAJOR)));
  cudnnTensorDescriptor_t x = nullptr;
  cudnnFilterDescriptor_t filters = nullptr;
  cudnnConvolutionDescriptor_t window = nullptr;
  const std::vector statuses{
      cudnnCreateTensorDescriptor(&x),
      cudnnCreateFilterDescriptor(&filters),
      cudnnCreateConvolutionDescriptor(&window),
      cudnnSetTensor4dDescriptor(x, CUDNN_TENSOR_NHWC, CUDNN_DATA_BFLOAT16, 2, 16, 5, 6),
      cudnnSetFilter4dDescriptor(filters, CUDNN_DATA_BFLOAT16, CUDNN_TENSOR_NHWC, 32, 16, 3, 3),
      cudnnSetConvolution2dDescriptor(window, 1, 1, 2, 2, 1, 1, CUDNN_CROSS_CORRELATION,
                                      CUDNN_DATA_FLOAT),
      cudnnSetConvolutionMathType(window, CUDNN_FMA_MATH),
      cudnnDestroyTensorDescriptor(x),
      cudnnDestroyFilterDescriptor(filters),
      cudnnDestroyConvolutionDescriptor(window)};
  EXPECT_THAT(statuses, testing::Each(CUDNN_STATUS_SUCCESS));
  EXPECT_THAT(cudnnGetErrorString(CUDNN_STATUS_BAD_PARAM), testing::HasSubstr("BAD_PARAM"));
}
#endif

TEST(Loader, FindsNcclAtFirstUse) {
  EXPECT_FALSE(is_loaded("libnccl.so.2"));
  int version = 0;
  EXPECT_EQ(ncclGetVersion(&version), ncclSuccess);
  EXPECT_GE(version, NCCL_VERSION(2, 9, 0));
  EXPECT_THAT(ncclGetErrorString(ncclInvalidUsage), testing::HasSubstr("invalid usage"));
  ncclResult_t state = ncclSuccess;
  EXPECT_EQ(ncclCommGetAsyncError(nullptr, &state), ncclInvalidArgument);
  EXPECT_EQ(ncclCommDestroy(nullptr), ncclSuccess);
}

}  // namespace
}  // namespace ddp
