#pragma once

#include <functional>

#include "engine/ops/op_list.h"

namespace ddp::cuda {

// A pass of fusion returns the plain operations that each of its fusions has replaced, forward and
// backward together. The fusion's proof is held against those.
using Replaced = std::vector<Ops>;
using FusionPass = std::function<Replaced(OpList&)>;

}  // namespace ddp::cuda
