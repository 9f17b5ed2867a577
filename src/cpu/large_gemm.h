#pragma once

#include "nn/backend.h"

namespace ddp {

// From this many multiply-adds on, oneDNN's forward product repays its packing of both matrices.
constexpr double kLargeGemm = 1 << 28;

// y (rows, out) = x (rows, in) weight^T, by oneDNN.
void large_gemm(Matrix x, Matrix weight, Matrix y, int threads);

}  // namespace ddp
