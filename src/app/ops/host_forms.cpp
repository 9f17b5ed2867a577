#include "app/ops/all.h"
#include "engine/cpu/host_loops.h"

namespace ddp {

#define DDP_HOST_FORM(Own) template void run_on_host(const Own&, HostLoops&);
DDP_FOR_EACH_OWN_OP(DDP_HOST_FORM)

}  // namespace ddp
