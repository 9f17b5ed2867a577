#pragma once

#include "cuda/kernels.h"
#include "cuda/matmul_plan.h"
#include "engine/ops/backend.h"

namespace ddp::cuda {

// The fastest of the algorithms that give the same bits as the first, so that no result depends on
// a timing. It overwrites the product's result, and waits for the GPU by downloading from `memory`.
MatmulAlgorithm fastest_of(const std::vector<MatmulAlgorithm>& algorithms, const Matmul& product,
                           const Stream& stream, Scratch* scratch, Backend& memory);

}  // namespace ddp::cuda
