#pragma once

#include "nn/backend.h"

namespace ddp {

// The CPU backend with SIMD kernels for the best instruction set that this processor has.
std::unique_ptr<Backend> make_fast_backend(int threads);

// How many threads gain from a forward pass of this many multiply-adds.
int useful_threads(double multiply_adds);

// How many of a batch's rows a dense model should take at once, at so many multiply-adds a row.
int cached_rows(int rows, double multiply_adds, int threads);

// Gives every row the mean of all rows, in the columns [begin, end): multiples of kRowAlignment.
void average_rows(Matrix m, int begin, int end);

}  // namespace ddp
