// Hides the real cuda/launch.cuh, and gives the kernels what nvcc would.
#pragma once

#include <cuda_runtime.h>
#include <math.h>

#include <cstring>
#include <type_traits>

#include "emulator/machine.h"
#include "emulator/threads.h"

#undef __shared__
#define __shared__ static thread_local
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#undef __forceinline__
#define __forceinline__ inline

#define threadIdx (ddp::emulator::thread_index())
#define blockIdx (ddp::emulator::block_index())
#define blockDim (ddp::emulator::block_size())
#define gridDim (ddp::emulator::grid_size())

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline void __syncthreads(int line = __builtin_LINE()) { ddp::emulator::barrier(line); }
inline void __syncwarp(int line = __builtin_LINE()) { ddp::emulator::warp_barrier(line); }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }

// One thread runs at a time, so every access is atomic and all see it at once.
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* count, unsigned last) {
  const unsigned before = *count;
  *count = before >= last ? 0 : before + 1;
  return before;
}

template <class T>
T __shfl_sync(unsigned lanes, T value, int source, int line = __builtin_LINE()) {
  uint64_t word = 0;
  static_assert(std::is_arithmetic_v<T> && sizeof value <= sizeof word);
  std::memcpy(&word, &value, sizeof value);
  word = ddp::emulator::shuffle(lanes, word, source, line);
  std::memcpy(&value, &word, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int bits, int line = __builtin_LINE()) {
  return __shfl_sync(lanes, value, ddp::emulator::own_lane() ^ bits, line);
}

inline bool __any_sync(unsigned lanes, bool is_true, int line = __builtin_LINE()) {
  return ddp::emulator::any(lanes, is_true, line);
}

namespace ddp::cuda {

template <class... Parameters, class... Arguments>
cudaError_t emulate(const emulator::LaunchConfig& config, cudaStream_t stream,
                    void (*kernel)(Parameters...), Arguments... arguments) {
  const auto call = [=] { kernel(arguments...); };
  using Call = decltype(call);
  static_assert(std::is_trivially_copyable_v<Call> && sizeof call <= 4096);
  return emulator::launch(
      config, stream, [](const void* copy) { (*static_cast<Call*>(copy))(); },
      std::as_bytes(std::span(&call, 1)));
}

template <class... Parameters, class... Arguments>
cudaError_t try_launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, cudaStream_t stream,
                       Arguments... arguments) {
  return emulate({grid, block}, stream, kernel, arguments...);
}

template <class... Parameters, class... Arguments>
cudaError_t try_launch_tuned(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
                             cudaStream_t stream, Arguments... arguments) {
  return emulate(
      {grid, block, static_cast<size_t>(shared_bytes), /*is_cooperative=*/false, /*is_tuned=*/true},
      stream, kernel, arguments...);
}

template <class Kernel>
int resident_blocks(Kernel /*kernel*/, int /*threads*/) {
  return 1;
}

template <class Parameter>
cudaError_t try_launch_cooperative(void (*kernel)(Parameter), dim3 grid, dim3 block,
                                   int shared_bytes, cudaStream_t stream, Parameter argument) {
  return emulate({grid, block, static_cast<size_t>(shared_bytes), /*is_cooperative=*/true}, stream,
                 kernel, argument);
}

// kernel<<<grid, block>>>, which leaves its error for cudaGetLastError.
template <class Kernel>
auto chevrons(Kernel kernel, dim3 grid, dim3 block) {
  return [=](auto... arguments) {
    emulator::leave_error(try_launch(kernel, grid, block, nullptr, arguments...));
  };
}

}  // namespace ddp::cuda
