// faulty_kernels NAME: launches a kernel with that fault, which the emulator must report.
#include <mpi.h>
#include <nccl.h>

#include <map>
#include <string>

#include "cuda/primitives.cuh"

namespace {

using namespace ddp::cuda;

void wait_for_all_blocks(unsigned* arrivals) {
  if (threadIdx.x == 0) {
    increment_release(arrivals);
    wait_until([&] { return load_acquire(arrivals) >= gridDim.x; });
  }
  __syncthreads();
}

// Each block has its own shared memory, which outlasts the barrier.
void sound(unsigned* arrivals) {
  auto& own = dynamic_shared_memory<unsigned[64]>();
  own[threadIdx.x] = blockIdx.x;
  __syncwarp();
  const unsigned neighbours = own[threadIdx.x ^ 1];
  wait_for_all_blocks(arrivals);
  if (neighbours != blockIdx.x || own[threadIdx.x ^ 32] != blockIdx.x || *arrivals != gridDim.x)
    ddp::emulator::fault("a wrong result");
}

void absent_block(unsigned* arrivals) {
  if (blockIdx.x != 1) wait_for_all_blocks(arrivals);
}

void race_of_warps(unsigned* arrivals) {
  auto& own = dynamic_shared_memory<unsigned[64]>();
  own[threadIdx.x] = 0;
  __syncthreads();
  own[threadIdx.x] = 1;
  __syncwarp();
  *arrivals = own[threadIdx.x ^ 32];
}

// A copy arrives only when its own thread waits for it.
void copy_not_awaited(unsigned* arrivals) {
  auto& own = dynamic_shared_memory<unsigned[64]>();
  if (threadIdx.x == 0) copy_async(own, arrivals, /*is_real=*/false);
  __syncthreads();
  *arrivals = own[0];
  if (threadIdx.x == 0) await_copies();
}

void overrun(unsigned* /*arrivals*/) { (&dynamic_shared_memory<unsigned>())[threadIdx.x + 1] = 0; }

// Both ranks capture two all-reduces alike, and then each replays another.
int replay_other_captures(float* values) {
  int rank = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  setenv("NCCL_HOSTID", std::to_string(rank).c_str(), 1);
  ncclComm_t comm = nullptr;
  ncclCommInitRank(&comm, 2, {}, rank);
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaGraphExec_t graphs[2];
  for (cudaGraphExec_t& executable : graphs) {
    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    ncclAllReduce(values, values, 1, ncclFloat, ncclSum, comm, stream);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
  }
  cudaGraphLaunch(graphs[rank], stream);
  cudaStreamSynchronize(stream);
  return MPI_Finalize();
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const std::string name = argv[1];
  const std::map<std::string, void (*)(unsigned*)> kernels{{"sound", sound},
                                                           {"not-cooperative", wait_for_all_blocks},
                                                           {"absent-block", absent_block},
                                                           {"race-of-warps", race_of_warps},
                                                           {"copy-not-awaited", copy_not_awaited},
                                                           {"overrun", overrun}};
  unsigned* arrivals = nullptr;
  cudaMalloc(&arrivals, sizeof *arrivals);
  cudaMemset(arrivals, 0, sizeof *arrivals);
  if (name == "other-captures") return replay_other_captures(reinterpret_cast<float*>(arrivals));
  const cudaError_t status = name == "not-cooperative"
                                 ? try_launch(kernels.at(name), 3, 64, nullptr, arrivals)
                                 : try_launch_cooperative(kernels.at(name), 3, 64,
                                                          64 * sizeof(unsigned), nullptr, arrivals);
  return status == cudaSuccess && cudaStreamSynchronize(nullptr) == cudaSuccess ? 0 : 1;
}
