#include "app/ops/all.h"
#include "engine/ops/gpu_form.h"

namespace ddp {

#define DDP_GPU_FORM(Own) template void run_on_gpu(const Own&, cuda::GpuLoops&);
DDP_FOR_EACH_OWN_OP(DDP_GPU_FORM)

}  // namespace ddp
