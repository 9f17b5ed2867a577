// cuBLAS and NCCL are not linked. These functions of the same names load them at first use, so the
// executable starts, and trains on the CPU, where NVIDIA's libraries are absent.
#include <cublas_v2.h>
#include <dlfcn.h>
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
