// What torch.save writes, read as data: nothing in a file is imported or run.
#pragma once

#include "engine/core/files.h"
#include "engine/core/state_dict.h"

namespace ddp {

bool is_torch_file(const OpenFile& file);

struct TorchWeights {
  StateDict tensors;
  std::string remark;  // on the other sets of weights in the file, if it has any
};

// Finds the state_dict or module, wherever it is nested. An error's message continues
// "cannot load FILE: ".
TorchWeights read_torch_file(const OpenFile& file);

}  // namespace ddp
