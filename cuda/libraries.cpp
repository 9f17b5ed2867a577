// cuBLAS, cuDNN and NCCL are not linked. These functions of the same names load them at first use,
// so the executable starts, and trains on the CPU, where NVIDIA's libraries are absent.
#include <cublas_v2.h>
#include <dlfcn.h>
#ifdef DDP_CUDNN_DIR
#include <cudnn.h>
#endif
#ifdef DDP_NCCL_DIR
#include <nccl.h>
#endif

#include "util/error.h"

namespace {

// LD_LIBRARY_PATH and the system's folders come first, then the one that the build found.
void* find(const std::string& library, const std::string& built_with, const char* function) {
  void* loaded = dlopen(library.c_str(), RTLD_NOW);
  const std::string first_cause = loaded == nullptr ? std::string(dlerror()) + "; " : "";
  if (loaded == nullptr) loaded = dlopen((built_with + "/" + library).c_str(), RTLD_NOW);
  void* found = loaded != nullptr ? dlsym(loaded, function) : nullptr;
  if (found == nullptr) {
    throw ddp::failure(
        "cannot load {}: {}{}. Load its module, or add its folder to LD_LIBRARY_PATH.", library,
        first_cause, dlerror());
  }
  return found;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments bring their own
#define FORWARD(library, folder, Result, name, parameters, arguments)                              \
  Result name parameters {                                                                         \
    static const auto real = reinterpret_cast<Result(*) parameters>(find(library, folder, #name)); \
    return real arguments;                                                                         \
  }
// NOLINTEND(bugprone-macro-parentheses)

#define CUBLAS(...) \
  FORWARD(fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR), DDP_CUBLAS_DIR, __VA_ARGS__)
#define CUDNN(...) FORWARD(fmt::format("libcudnn.so.{}", CUDNN_MAJOR), DDP_CUDNN_DIR, __VA_ARGS__)
#define NCCL(...) FORWARD("libnccl.so.2", DDP_NCCL_DIR, __VA_ARGS__)

// clang-format off
CUBLAS(cublasStatus_t, cublasCreate_v2, (cublasHandle_t* handle), (handle))
CUBLAS(cublasStatus_t, cublasDestroy_v2, (cublasHandle_t handle), (handle))
CUBLAS(cublasStatus_t, cublasGetProperty, (libraryPropertyType type, int* value), (type, value))
CUBLAS(const char*, cublasGetStatusString, (cublasStatus_t status), (status))
CUBLAS(cublasStatus_t, cublasSetStream_v2, (cublasHandle_t handle, cudaStream_t stream),
       (handle, stream))
CUBLAS(cublasStatus_t, cublasSetWorkspace_v2, (cublasHandle_t handle, void* memory, size_t bytes),
       (handle, memory, bytes))
CUBLAS(cublasStatus_t, cublasSetPointerMode_v2, (cublasHandle_t handle, cublasPointerMode_t mode),
       (handle, mode))
CUBLAS(cublasStatus_t, cublasGemmEx,
       (cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
        const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
        cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
        cublasComputeType_t arithmetic, cublasGemmAlgo_t algorithm),
       (handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc,
        arithmetic, algorithm))

#ifdef DDP_CUDNN_DIR
using TensorInfo = cudnnTensorDescriptor_t;
using FilterInfo = cudnnFilterDescriptor_t;
using WindowInfo = cudnnConvolutionDescriptor_t;
CUDNN(const char*, cudnnGetErrorString, (cudnnStatus_t status), (status))
CUDNN(cudnnStatus_t, cudnnCreate, (cudnnHandle_t* handle), (handle))
CUDNN(cudnnStatus_t, cudnnDestroy, (cudnnHandle_t handle), (handle))
CUDNN(cudnnStatus_t, cudnnSetStream, (cudnnHandle_t handle, cudaStream_t stream), (handle, stream))
CUDNN(cudnnStatus_t, cudnnCreateTensorDescriptor, (TensorInfo* info), (info))
CUDNN(cudnnStatus_t, cudnnDestroyTensorDescriptor, (TensorInfo info), (info))
CUDNN(cudnnStatus_t, cudnnCreateFilterDescriptor, (FilterInfo* info), (info))
CUDNN(cudnnStatus_t, cudnnDestroyFilterDescriptor, (FilterInfo info), (info))
CUDNN(cudnnStatus_t, cudnnCreateConvolutionDescriptor, (WindowInfo* info), (info))
CUDNN(cudnnStatus_t, cudnnDestroyConvolutionDescriptor, (WindowInfo info), (info))
CUDNN(cudnnStatus_t, cudnnSetTensor4dDescriptor,
      (TensorInfo info, cudnnTensorFormat_t format, cudnnDataType_t type, int n, int c, int h,
       int w),
      (info, format, type, n, c, h, w))
CUDNN(cudnnStatus_t, cudnnSetFilter4dDescriptor,
      (FilterInfo info, cudnnDataType_t type, cudnnTensorFormat_t format, int n, int c, int h,
       int w),
      (info, type, format, n, c, h, w))
CUDNN(cudnnStatus_t, cudnnSetConvolution2dDescriptor,
      (WindowInfo info, int pad_h, int pad_w, int u, int v, int gap_h, int gap_w,
       cudnnConvolutionMode_t mode, cudnnDataType_t sums),
      (info, pad_h, pad_w, u, v, gap_h, gap_w, mode, sums))
CUDNN(cudnnStatus_t, cudnnSetConvolutionMathType,
      (WindowInfo info, cudnnMathType_t math),
      (info, math))

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
// Each direction makes an array C from two others, A and B.
#define CUDNN_DIRECTION(Direction, Algorithm, Ranked, A, B, C)                                     \
  CUDNN(cudnnStatus_t, cudnnGetConvolution##Direction##Algorithm_v7,                               \
        (cudnnHandle_t handle, A a, B b, WindowInfo window, C c, int most, int* count,             \
         Ranked* ranking),                                                                         \
        (handle, a, b, window, c, most, count, ranking))                                           \
  CUDNN(cudnnStatus_t, cudnnGetConvolution##Direction##WorkspaceSize,                              \
        (cudnnHandle_t handle, A a, B b, WindowInfo window, C c, Algorithm how, size_t* bytes),    \
        (handle, a, b, window, c, how, bytes))                                                     \
  CUDNN(cudnnStatus_t, cudnnConvolution##Direction,                                                \
        (cudnnHandle_t handle, const void* alpha, A a, const void* as, B b, const void* bs,        \
         WindowInfo window, Algorithm how, void* memory, size_t bytes, const void* beta, C c,      \
         void* cs),                                                                                \
        (handle, alpha, a, as, b, bs, window, how, memory, bytes, beta, c, cs))
// NOLINTEND(bugprone-macro-parentheses)
CUDNN_DIRECTION(Forward, cudnnConvolutionFwdAlgo_t, cudnnConvolutionFwdAlgoPerf_t,
                TensorInfo, FilterInfo, TensorInfo)
CUDNN_DIRECTION(BackwardData, cudnnConvolutionBwdDataAlgo_t, cudnnConvolutionBwdDataAlgoPerf_t,
                FilterInfo, TensorInfo, TensorInfo)
CUDNN_DIRECTION(BackwardFilter, cudnnConvolutionBwdFilterAlgo_t,
                cudnnConvolutionBwdFilterAlgoPerf_t, TensorInfo, TensorInfo, FilterInfo)
#endif

#ifdef DDP_NCCL_DIR
NCCL(ncclResult_t, ncclGetVersion, (int* version), (version))
NCCL(const char*, ncclGetErrorString, (ncclResult_t status), (status))
NCCL(ncclResult_t, ncclGetUniqueId, (ncclUniqueId* id), (id))
NCCL(ncclResult_t, ncclCommInitRank, (ncclComm_t* comm, int ranks, ncclUniqueId id, int rank),
     (comm, ranks, id, rank))
NCCL(ncclResult_t, ncclCommDestroy, (ncclComm_t comm), (comm))
NCCL(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* state), (comm, state))
NCCL(ncclResult_t, ncclAllReduce,
     (const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
      ncclComm_t comm, cudaStream_t stream),
     (from, to, count, type, op, comm, stream))
#endif
// clang-format on
