#pragma once

#include <vector>

#include "nn/backend.h"
#include "util/tensor.h"

namespace ddp {

// Where each named tensor lies in a flat array. Weights, gradients and the optimizer's moments are
// arrays of this one layout, so an all-reduce or an update is one pass over one array.
class ParameterLayout {
 public:
  struct Parameter {
    std::string name;
    std::vector<int64_t> shape;  // PyTorch's: (rows, cols), or (cols) for one row
    int fan_in;
    size_t offset;

    Matrix in(float* array) const;
  };

  Parameter add(std::string name, std::vector<int64_t> shape, int fan_in);

  // In floats, padding included.
  size_t size() const { return size_; }
  int64_t parameter_count() const;

  // PyTorch's default for Linear: uniform within 1 / sqrt(fan_in) of zero.
  Tensors random_tensors(uint64_t seed) const;

  // Between an array in backend memory and PyTorch's tensors. Import refuses any that do not fit.
  Tensors export_tensors(Backend& backend, const float* array) const;
  void import_tensors(Backend& backend, const Tensors& tensors, float* array) const;

 private:
  std::vector<Parameter> parameters_;
  size_t size_ = 0;
};

}  // namespace ddp
