#pragma once

#include "nn/model.h"
#include "settings.h"

namespace ddp {

// The `predict` command, on this process alone. Returns what it prints.
std::string predict(const Options& options, const std::function<void(Model&)>& load_weights);

}  // namespace ddp
