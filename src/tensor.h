// The one view of backend memory. C++17, as is src/ops/, so that old CUDA toolkits can include it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "util/anywhere.h"

namespace ddp {

// Rows are padded with zeros to a multiple of 64 bytes, so that kernels need no tail loops. The
// multiple is odd because rows a power of two apart compete for the same few cache sets.
constexpr int kRowAlignment = 16;
DDP_ANYWHERE constexpr int row_stride(int cols) {
  return ((cols + kRowAlignment - 1) / kRowAlignment | 1) * kRowAlignment;
}

// Rows, whose columns are the last dimension: (cols), (count, cols), (count, tokens, cols), or
// images with their channels last, (count, height, width, cols). Images and integers are unpadded.
struct Tensor {
  enum Type : uint8_t { f32, i32, u8 };

  void* data = nullptr;
  Type type = f32;
  uint8_t rank = 0;          // 0 where an operation's optional tensor is left out
  int shape[4]{0, 1, 1, 0};  // as of images: a dimension that it lacks is 1
  int stride = 0;            // elements from one row to the next

  Tensor() = default;
  Tensor(void* data, std::initializer_list<int> extents, Type type = f32)
      : data(data), type(type), rank(static_cast<uint8_t>(extents.size())) {
    shape[0] = rank > 1 ? *extents.begin() : 1;
    for (int i = 1; i < rank - 1; ++i) shape[4 - rank + i] = extents.begin()[i];
    *this = with_cols(extents.end()[-1]);
  }

  DDP_ANYWHERE explicit operator bool() const { return rank != 0; }
  DDP_ANYWHERE int count() const { return shape[0]; }
  DDP_ANYWHERE int height() const { return shape[1]; }
  DDP_ANYWHERE int width() const { return shape[2]; }
  DDP_ANYWHERE int cols() const { return shape[3]; }
  DDP_ANYWHERE int area() const { return height() * width(); }  // a sample's rows
  DDP_ANYWHERE std::ptrdiff_t rows() const { return std::ptrdiff_t{count()} * area(); }
  DDP_ANYWHERE std::ptrdiff_t size() const { return rows() * stride; }  // with the padding

  template <class T>
  DDP_ANYWHERE T* as() const {
    return static_cast<T*>(data);
  }
  DDP_ANYWHERE float* operator[](std::ptrdiff_t row) const { return as<float>() + row * stride; }
  DDP_ANYWHERE float* pixel(int n, int row, int col) const {
    return (*this)[(std::ptrdiff_t{n} * height() + row) * width() + col];
  }

  // Whether vectors fit the rows, and whether they can also run on from one row into the next.
  bool is_aligned() const { return stride % kRowAlignment == 0; }
  bool is_packed() const { return is_aligned() && stride == cols(); }

  Tensor with_cols(int cols) const {
    Tensor other = *this;
    other.shape[3] = cols;
    other.stride = type == f32 && rank < 4 ? row_stride(cols) : cols;
    return other;
  }

  // Some of the samples.
  Tensor slice(int first, int count) const {
    Tensor part = *this;
    part.data = as<char>() + std::ptrdiff_t{first} * area() * stride * (type == u8 ? 1 : 4);
    part.shape[0] = count;
    return part;
  }
};

inline Tensor matrix_at(void* data, std::ptrdiff_t rows, int cols, int stride) {
  Tensor matrix(data, {static_cast<int>(rows), cols});
  matrix.stride = stride;
  return matrix;
}

// Where a parameter's gradient goes.
struct Gradient : Tensor {
  bool accumulate = false;  // an earlier use of the parameter, or micro-batch, has left its own

  DDP_ANYWHERE void put(int row, int col, double value) const {
    (*this)[row][col] = static_cast<float>(value + (accumulate ? (*this)[row][col] : 0));
  }
};

}  // namespace ddp
