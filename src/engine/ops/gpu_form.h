// Gives a program's own operations their GPU form, in a file that nvcc compiles.
#pragma once

#include "engine/ops/op.h"

#if defined(__CUDACC__) || defined(DDP_EMULATED_CUDA)
#include "cuda/loops.cuh"
#else
#include "engine/core/error.h"
#endif

namespace ddp {

template <class Own>
void run_on_gpu([[maybe_unused]] const Own& op, [[maybe_unused]] cuda::GpuLoops& on) {
#if defined(__CUDACC__) || defined(DDP_EMULATED_CUDA)
  op.run(on);
#else
  throw bad_input("{} was compiled without nvcc. Build it with a CUDA toolkit, or use the CPU.",
                  name_of(Op(op)));
#endif
}

}  // namespace ddp
