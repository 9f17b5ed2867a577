// cuBLAS, cuDNN and NCCL are not linked. These functions of the same names load them at first use,
// so the executable starts, and trains on the CPU, where NVIDIA's libraries are absent.
#include "cuda/libraries.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "engine/core/error.h"

namespace ddp::cuda {
namespace {

struct LibraryFile {
  std::string name;
  std::string build_folder;  // where the build found it
};

LibraryFile file_of([[maybe_unused]] Library library) {
#ifdef DDP_CUDNN_DIR
  if (library == Library::cudnn) return {fmt::format("libcudnn.so.{}", CUDNN_MAJOR), DDP_CUDNN_DIR};
#endif
#ifdef DDP_NCCL_DIR
  if (library == Library::nccl) return {"libnccl.so.2", DDP_NCCL_DIR};
#endif
  return {fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR), DDP_CUBLAS_DIR};
}

// LD_LIBRARY_PATH comes first, then the folder that the build found. Only then is the loader given
// the bare name, for which it would take a system's old copy.
std::string locate(const LibraryFile& library) {
  const char* path = std::getenv("LD_LIBRARY_PATH");
  std::istringstream folders(
      fmt::format("{}:{}", path != nullptr ? path : "", library.build_folder));
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string file = folder + "/" + library.name;
    if (!folder.empty() && access(file.c_str(), F_OK) == 0) return file;
  }
  return library.name;
}

void* load(Library library) {
  if (void* loaded = dlopen(locate(file_of(library)).c_str(), RTLD_NOW)) return loaded;
  throw failure("cannot load {}: {}. Load its module, or put its folder first in LD_LIBRARY_PATH.",
                file_of(library).name, dlerror());
}

void* find(Library library, const char* function) {
  if (void* found = dlsym(load(library), function)) return found;
  throw failure("{} is too old: it has no {}. Put a newer one's folder first in LD_LIBRARY_PATH.",
                loaded_file(library), function);
}

}  // namespace

bool has_file(Library library) { return locate(file_of(library)) != file_of(library).name; }

std::string loaded_file(Library library) {
  const link_map* file = nullptr;
  dlinfo(load(library), RTLD_DI_LINKMAP, &file);
  return file->l_name;
}

}  // namespace ddp::cuda

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments bring their own
#define FORWARD(library, Result, name, parameters, arguments)                    \
  Result name parameters {                                                       \
    static const auto real =                                                     \
        reinterpret_cast<Result(*) parameters>(ddp::cuda::find(library, #name)); \
    return real arguments;                                                       \
  }
// NOLINTEND(bugprone-macro-parentheses)

#define CUBLAS(...) FORWARD(ddp::cuda::Library::cublas, __VA_ARGS__)
#define CUDNN(...) FORWARD(ddp::cuda::Library::cudnn, __VA_ARGS__)
#define NCCL(...) FORWARD(ddp::cuda::Library::nccl, __VA_ARGS__)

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
CUBLAS(cublasStatus_t, cublasGemmStridedBatchedEx,
       (cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
        const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_step,
        const void* b, cudaDataType b_type, int ldb, long long b_step, const void* beta, void* c,
        cudaDataType c_type, int ldc, long long c_step, int count, cublasComputeType_t arithmetic,
        cublasGemmAlgo_t algorithm),
       (handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, a_step, b, b_type, ldb, b_step, beta, c,
        c_type, ldc, c_step, count, arithmetic, algorithm))
CUBLAS(cublasStatus_t, cublasGemmEx,
       (cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
        const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
        cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
        cublasComputeType_t arithmetic, cublasGemmAlgo_t algorithm),
       (handle, on_a, on_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc,
        arithmetic, algorithm))

// libcublas loads libcublasLt, and a search for a symbol goes on there.
CUBLAS(cublasStatus_t, cublasLtMatrixLayoutCreate,
       (cublasLtMatrixLayout_t* made, cudaDataType type, uint64_t rows, uint64_t cols, int64_t lead),
       (made, type, rows, cols, lead))
CUBLAS(cublasStatus_t, cublasLtMatrixLayoutDestroy, (cublasLtMatrixLayout_t own), (own))
CUBLAS(cublasStatus_t, cublasLtMatmulDescCreate,
       (cublasLtMatmulDesc_t* made, cublasComputeType_t arithmetic, cudaDataType_t scale_type),
       (made, arithmetic, scale_type))
CUBLAS(cublasStatus_t, cublasLtMatmulDescDestroy, (cublasLtMatmulDesc_t own), (own))
CUBLAS(cublasStatus_t, cublasLtMatmulDescSetAttribute,
       (cublasLtMatmulDesc_t own, cublasLtMatmulDescAttributes_t name, const void* value, size_t bytes),
       (own, name, value, bytes))
CUBLAS(cublasStatus_t, cublasLtMatmulPreferenceCreate, (cublasLtMatmulPreference_t* made), (made))
CUBLAS(cublasStatus_t, cublasLtMatmulPreferenceDestroy, (cublasLtMatmulPreference_t own), (own))
CUBLAS(cublasStatus_t, cublasLtMatmulPreferenceSetAttribute,
       (cublasLtMatmulPreference_t own, cublasLtMatmulPreferenceAttributes_t name, const void* value,
        size_t bytes),
       (own, name, value, bytes))
CUBLAS(cublasStatus_t, cublasLtMatmulAlgoGetHeuristic,
       (cublasLtHandle_t handle, cublasLtMatmulDesc_t product, cublasLtMatrixLayout_t a,
        cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
        cublasLtMatmulPreference_t preference, int most, cublasLtMatmulHeuristicResult_t* answers,
        int* count),
       (handle, product, a, b, c, d, preference, most, answers, count))
CUBLAS(cublasStatus_t, cublasLtMatmulAlgoCheck,
       (cublasLtHandle_t handle, cublasLtMatmulDesc_t product, cublasLtMatrixLayout_t a,
        cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
        const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulHeuristicResult_t* needs),
       (handle, product, a, b, c, d, algorithm, needs))
CUBLAS(cublasStatus_t, cublasLtMatmulAlgoConfigGetAttribute,
       (const cublasLtMatmulAlgo_t* algorithm, cublasLtMatmulAlgoConfigAttributes_t name, void* value,
        size_t bytes, size_t* written),
       (algorithm, name, value, bytes, written))
CUBLAS(cublasStatus_t, cublasLtMatmul,
       (cublasLtHandle_t handle, cublasLtMatmulDesc_t product, const void* alpha, const void* a,
        cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
        const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
        cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
        size_t bytes, cudaStream_t stream),
       (handle, product, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algorithm,
        workspace, bytes, stream))

#ifdef DDP_CUDNN_DIR
CUDNN(const char*, cudnnGetErrorString, (cudnnStatus_t status), (status))
CUDNN(cudnnStatus_t, cudnnCreate, (cudnnHandle_t* handle), (handle))
CUDNN(cudnnStatus_t, cudnnDestroy, (cudnnHandle_t handle), (handle))
CUDNN(cudnnStatus_t, cudnnSetStream, (cudnnHandle_t handle, cudaStream_t stream), (handle, stream))
CUDNN(cudnnStatus_t, cudnnGetProperty, (libraryPropertyType type, int* value), (type, value))
CUDNN(cudnnStatus_t, cudnnBackendCreateDescriptor,
      (cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t* made), (kind, made))
CUDNN(cudnnStatus_t, cudnnBackendDestroyDescriptor, (cudnnBackendDescriptor_t own), (own))
CUDNN(cudnnStatus_t, cudnnBackendFinalize, (cudnnBackendDescriptor_t own), (own))
CUDNN(cudnnStatus_t, cudnnBackendSetAttribute,
      (cudnnBackendDescriptor_t own, cudnnBackendAttributeName_t name,
       cudnnBackendAttributeType_t type, int64_t count, const void* values),
      (own, name, type, count, values))
CUDNN(cudnnStatus_t, cudnnBackendGetAttribute,
      (cudnnBackendDescriptor_t own, cudnnBackendAttributeName_t name,
       cudnnBackendAttributeType_t type, int64_t most, int64_t* count, void* values),
      (own, name, type, most, count, values))
CUDNN(cudnnStatus_t, cudnnBackendExecute,
      (cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack),
      (handle, plan, pack))
#endif

#ifdef DDP_NCCL_DIR
NCCL(ncclResult_t, ncclGetVersion, (int* version), (version))
NCCL(const char*, ncclGetErrorString, (ncclResult_t status), (status))
NCCL(ncclResult_t, ncclGetUniqueId, (ncclUniqueId* id), (id))
NCCL(ncclResult_t, ncclCommInitRank, (ncclComm_t* comm, int ranks, ncclUniqueId id, int rank),
     (comm, ranks, id, rank))
NCCL(ncclResult_t, ncclCommFinalize, (ncclComm_t comm), (comm))
NCCL(ncclResult_t, ncclCommAbort, (ncclComm_t comm), (comm))
NCCL(ncclResult_t, ncclCommDestroy, (ncclComm_t comm), (comm))
NCCL(ncclResult_t, ncclCommGetAsyncError, (ncclComm_t comm, ncclResult_t* state), (comm, state))
NCCL(ncclResult_t, ncclGroupStart, (), ())
NCCL(ncclResult_t, ncclGroupEnd, (), ())
NCCL(ncclResult_t, ncclSend,
     (const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream),
     (from, count, type, peer, comm, stream))
NCCL(ncclResult_t, ncclRecv,
     (void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream),
     (to, count, type, peer, comm, stream))
NCCL(ncclResult_t, ncclBroadcast,
     (const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
      cudaStream_t stream),
     (from, to, count, type, root, comm, stream))
NCCL(ncclResult_t, ncclAllReduce,
     (const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
      ncclComm_t comm, cudaStream_t stream),
     (from, to, count, type, op, comm, stream))
#endif
// clang-format on
