#pragma once

#include "cli/options.h"
#include "util/tensor.h"

namespace ddp {

// The `predict` command, on this process alone. Returns what it prints.
std::string predict(const Options& options, Tensors weights);

}  // namespace ddp
