// Runs kernels: one block at a time, with a fiber for each thread. A warp runs alone as far as the
// next barrier. The orders of blocks, warps and lanes change all the time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

namespace ddp::emulator {

struct Running {
  uint3 block_index;
  dim3 block;
  dim3 grid;
  int thread;            // its number in the block
  uint64_t phase;        // grows at every barrier and every new block
  uint64_t first_phase;  // of this block
  std::span<const std::byte> stack;
  std::span<const std::byte> parameters;
};

// Null outside kernels.
const Running* running();

// Each thread calls body() on a copy of `parameters` that is taken now.
cudaError_t launch(dim3 grid, dim3 block, cudaStream_t stream, void (*body)(const void*),
                   std::span<const std::byte> parameters);

// For kernels.
uint3 thread_index();
uint3 block_index();
dim3 block_size();
dim3 grid_size();

// `line` tells one call in the source from another.
void barrier(int line);
uint64_t shuffle_xor(unsigned lanes, uint64_t value, int bits, int line);

}  // namespace ddp::emulator
