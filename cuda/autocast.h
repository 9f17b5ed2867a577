#pragma once

#include "engine/ops/op_list.h"

namespace ddp::cuda {

// Mixed precision for a list that is all fp32, by the rules of torch.autocast. Matrix products take
// and give bf16, an operation that accepts either type keeps its input's, and the others get fp32.
// An activation's gradient has the activation's type. Casts go wherever two of these disagree.
void autocast(OpList& list);

}  // namespace ddp::cuda
