#include "app/ops/all.h"
#include "engine/ops/gpu_form.h"

#if defined(__CUDACC__) || defined(DDP_EMULATED_CUDA)
#include "app/ops/binary_attention.cuh"
#endif

namespace ddp {

#define DDP_GPU_FORM(Own) template void run_on_gpu(const Own&, cuda::GpuLoops&);
DDP_FOR_EACH_OWN_OP(DDP_GPU_FORM)

}  // namespace ddp
