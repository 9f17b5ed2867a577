// Runs kernels, with a fiber for each thread. A warp runs alone as far as the next barrier, and a
// block until it ends or waits for another. The orders of blocks, warps and lanes change all the
// time. Only a cooperative launch has more than one block alive at once.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>
#include <vector>

namespace ddp::emulator {

constexpr int kWarpSize = 32;

struct LaunchConfig {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;  // dynamic
  bool is_cooperative = false;
  bool is_tuned = false;  // it proves itself, as a cooperative one does too
};

// When and by whom a word of shared memory was last read, or written.
struct Use {
  static constexpr uint8_t kSeveral = 255;
  uint32_t phase = 0;       // grows at each of the block's barriers
  uint16_t warp_phase = 0;  // and this at each __syncwarp() in between
  uint8_t warp = 0;
  uint8_t lane = 0;
};

struct LatestUses {
  Use read, write;
};

struct Running {
  LaunchConfig config;
  uint3 block_index;
  uint3 thread_index;
  Use use;               // what an access by this thread would be now
  uint32_t first_phase;  // of this block
  std::span<const std::byte> stack;
  std::span<const std::byte> parameters;
  std::span<std::byte> dynamic_shared;
  LatestUses* dynamic_uses;  // of each of its words
};

// Null outside kernels. Other threads may run code that is compiled with the checks.
inline thread_local constinit const Running* running = nullptr;

// Each thread calls body() on a copy of `parameters` that is taken now.
cudaError_t launch(const LaunchConfig& config, cudaStream_t stream, void (*body)(const void*),
                   std::span<const std::byte> parameters);

// For kernels.
uint3 thread_index();
int own_lane();
uint3 block_index();
dim3 block_size();
dim3 grid_size();
void* dynamic_shared_memory();

// `line` tells one call in the source from another.
void barrier(int line);
void warp_barrier(int line);
uint64_t shuffle(unsigned lanes, uint64_t value, int source_lane, int line);
bool any(unsigned lanes, bool is_true, int line);

// Waits for the whole warp. Then `work` is called once, with what each lane has brought.
using WarpWork = void (*)(std::span<void* const>);
void meet_in_warp(void* own, WarpWork work, int line);

struct AsyncCopy {
  void* to;
  const void* from;  // null for zeros
  size_t bytes;
};
std::vector<AsyncCopy>& pending_copies();  // this thread's

// Faults on a race in shared memory, on a read of what is not yet written there, and on an address
// that is not the GPU's.
void check_access(const void* first, size_t bytes, bool write);

// The same for a read of a matrix, of which a part may be unwritten. That part holds NaNs.
void check_matrix_row(const void* first, size_t bytes);

// Lets others run, between two looks at what this thread waits for.
void spin(bool is_first_look, int line);

}  // namespace ddp::emulator
