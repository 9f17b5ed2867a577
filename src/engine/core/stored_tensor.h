// A tensor as a file of weights stores it.
#pragma once

#include "engine/core/files.h"
#include "engine/core/state_dict.h"

namespace ddp {

// The bytes of an element, by safetensors' name for its type; 0 for one that cannot be read.
int element_size(const std::string& type);

// `strides` are in elements, and empty for PyTorch's own order. The tensor must lie within the
// `bytes` from `offset` on. A type that cannot be read is refused only when it is read.
LazyTensor stored_tensor(const OpenFile& file, uint64_t offset, uint64_t bytes,
                         const std::string& name, const std::string& type,
                         const std::vector<int64_t>& shape,
                         const std::vector<int64_t>& strides = {});

}  // namespace ddp
