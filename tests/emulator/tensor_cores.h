// The instructions that feed and drive the tensor cores. cuda/primitives.cuh says what each does.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ddp::emulator {

// Until await_copies(), the destination holds NaNs. Without a source, it gets zeros.
void copy_async(void* to, const void* from, size_t bytes);
void await_copies();

void load_matrices(uint32_t* words, const uint16_t* row, bool is_transposed, int line);
void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, int line);

}  // namespace ddp::emulator
