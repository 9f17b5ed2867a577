// The emulated machine. Tests set it up through the environment:
//
//   DDP_EMULATOR_HOST        its name, so that ranks can seem to be on several nodes
//   DDP_EMULATOR_GPUS        how many, before CUDA_VISIBLE_DEVICES chooses among them (8)
//   DDP_EMULATOR_CAPABILITY  their compute capability, times ten (80)
//   DDP_EMULATOR_MEGABYTES   their memory (1400)
//   DDP_EMULATOR_SMS         their multiprocessors, each of which holds one block (4)
//   DDP_EMULATOR_SEED        of the orders in which streams, blocks and threads run (0)
//   DDP_EMULATOR_TRACE       a file name; with the GPU's number added, it gets a line for each call
//   DDP_EMULATOR_DEFECT      no-driver, stub, old-driver, wrong-architecture, few-registers,
//                            wrong-product, wrong-tuned-kernels, no-cooperative-launch, trap,
//                            no-matmul-algorithms, failing-memory, nccl-error, wrong-all-reduce,
//                            endless-all-reduce or endless-finalize
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cmath>
#include <mutex>
#include <random>
#include <string_view>

namespace ddp::emulator {

int capability();
int multiprocessors();
size_t most_shared_bytes();  // of a block
size_t memory_bytes();
bool has_defect(std::string_view name);

// The current GPU's number in the machine, which is not its ordinal.
int current_gpu();

// Without its last `dropped` bits: to the nearest, and on a tie to the even one.
inline float rounded(float value, int dropped) {
  if (dropped == 0 || std::isnan(value)) return value;
  const uint32_t unit = 1U << dropped;
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((bits + unit / 2 - 1 + (bits >> dropped & 1)) & -unit);
}

std::minstd_rand& chance();

// Each host thread runs only the work that it has queued, and one at a time has the memory.
std::unique_lock<std::recursive_mutex> take_turn();

// For cudaGetLastError.
void leave_error(cudaError_t status);

// After a kernel's fault, every wait gives this.
cudaError_t& sticky_error();

void trace(std::string_view line);

// Ends the process, for what would crash, hang or go wrong unseen on a GPU.
[[noreturn]] void fault(std::string_view what);

}  // namespace ddp::emulator
