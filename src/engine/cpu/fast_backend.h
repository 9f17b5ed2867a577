#pragma once

#include "engine/ops/backend.h"

namespace ddp {

// The CPU backend with SIMD kernels for the best instruction set that this processor has. One that
// is reproducible gives the same bits on any number of threads.
std::unique_ptr<Backend> make_fast_backend(int threads, bool is_reproducible = false);

// The versions of those whose arithmetic the CPU's results depend on.
std::string cpu_libraries();

// How many threads gain from a forward pass of this many multiply-adds.
int useful_threads(double multiply_adds);

// How many of these samples a dense model should take at once, at so many multiply-adds each.
int cached_micro_batch(int samples, double multiply_adds, int threads);

// Gives every row the mean of all rows, in the columns [begin, end): multiples of kRowAlignment.
void average_rows(Tensor m, int begin, int end);

}  // namespace ddp
