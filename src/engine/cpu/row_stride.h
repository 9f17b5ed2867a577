#pragma once

#include "engine/core/tensor.h"

namespace ddp {

// On a CPU, a row is an odd number of cache lines. Rows a power of two apart would compete for the
// same few cache sets.
constexpr int row_stride(int cols) {
  return ((cols + kRowAlignment - 1) / kRowAlignment | 1) * kRowAlignment;
}

}  // namespace ddp
