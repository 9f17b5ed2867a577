#pragma once

#include <cstddef>

#include "util/anywhere.h"

namespace ddp {

// Rows are padded with zeros to a multiple of 64 bytes, so that kernels need no tail loops. The
// multiple is odd because rows a power of two apart compete for the same few cache sets.
constexpr int kRowAlignment = 16;
DDP_ANYWHERE constexpr int row_stride(int cols) {
  return ((cols + kRowAlignment - 1) / kRowAlignment | 1) * kRowAlignment;
}

// A row-major view of backend memory.
struct Matrix {
  float* data = nullptr;
  int rows = 0;
  int cols = 0;

  DDP_ANYWHERE std::ptrdiff_t stride() const { return row_stride(cols); }
  DDP_ANYWHERE std::size_t size() const { return rows * stride(); }
  DDP_ANYWHERE float* operator[](int row) const { return data + row * stride(); }
  Matrix slice(int first_row, int count) const { return {(*this)[first_row], count, cols}; }
};

}  // namespace ddp
