// Hides the real cuda/primitives.cuh.
#pragma once

#include "cuda/launch.cuh"
#include "emulator/tensor_cores.h"
#include "engine/core/half.h"

namespace ddp::cuda {

template <class T>
T& dynamic_shared_memory() {
  return *static_cast<T*>(emulator::dynamic_shared_memory());
}

inline void increment_release(unsigned* counter) { ++*counter; }
inline unsigned load_acquire(const unsigned* counter) { return *counter; }

template <class IsOver>
void wait_until(const IsOver& is_over, int line = __builtin_LINE()) {
  for (bool is_first_look = true; !is_over(); is_first_look = false)
    emulator::spin(is_first_look, line);
}

inline float fast_sqrt(float x) { return sqrtf(x); }
inline float fast_divide(float a, float b) { return a / b; }
inline float fast_log2(float x) { return log2f(x); }

inline void prefetch(const void* /*address*/) {}

inline void store_words(void* to, const uint32_t (&words)[4], bool is_real) {
  if (is_real) *static_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
}

inline uint32_t pack_bf16(float first, float second) {
  return to_bf16(first) | uint32_t{to_bf16(second)} << 16;
}

inline uint32_t add_bf16_pairs(uint32_t a, uint32_t b) {
  return pack_bf16(from_bf16(a) + from_bf16(b), from_bf16(a >> 16) + from_bf16(b >> 16));
}

inline bool has_bf16_instructions() { return emulator::capability() >= 80; }

using emulator::await_copies;

inline void copy_async(void* to, const void* from, bool is_real) {
  emulator::copy_async(to, is_real ? from : nullptr, 16);
}
inline void copy_float_async(float* to, const float* from, bool is_real) {
  emulator::copy_async(to, is_real ? from : nullptr, sizeof *to);
}

inline void load_matrices(uint32_t (&words)[4], const uint16_t* row, int line = __builtin_LINE()) {
  emulator::load_matrices(words, row, /*is_transposed=*/false, line);
}

inline void load_transposed_matrices(uint32_t (&words)[4], const uint16_t* row,
                                     int line = __builtin_LINE()) {
  emulator::load_matrices(words, row, /*is_transposed=*/true, line);
}

inline void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                int line = __builtin_LINE()) {
  emulator::mma(c, a, b0, b1, line);
}

}  // namespace ddp::cuda
