#pragma once

#include <vector>

#include "nn/backend.h"
#include "util/state_dict.h"

namespace ddp {

// How a tensor starts.
struct Init {
  enum Kind { constant, uniform, normal };
  Kind kind = constant;
  float size = 0;  // the value, the bound or the deviation

  // PyTorch's default for Linear and Conv2d.
  static Init for_fan_in(int count) { return {uniform, 1 / std::sqrt(static_cast<float>(count))}; }
};

// Where each named tensor lies in a flat array. Weights, gradients and the optimizer's moments are
// arrays of this one layout, so an all-reduce or an update is one pass over one array.
class ParameterLayout {
 public:
  struct Parameter {
    std::string name;
    // PyTorch's. (rows, cols) and (cols) lie as a Matrix, (out, in, height, width) with `in` last,
    // and () is a count.
    std::vector<int64_t> shape;
    Init init;
    size_t offset;
  };

  // Returns the tensor's offset.
  size_t add(std::string name, std::vector<int64_t> shape, Init init);

  // In floats, padding included.
  size_t size() const { return size_; }
  int64_t parameter_count() const;

  StateDict random_tensors(uint64_t seed) const;

  // Between an array in backend memory and PyTorch's tensors. Exported ones show the array as it
  // is when they are read. Import refuses any that do not fit.
  StateDict export_tensors(Backend& backend, const float* array) const;
  void import_tensors(Backend& backend, const StateDict& tensors, float* array) const;

  // Removes this layout's tensors from `all`, and returns them.
  StateDict take_own(StateDict& all) const;

 private:
  std::vector<Parameter> parameters_;
  size_t size_ = 0;
};

// Layers add to the layouts, and the model then allocates the arrays.
struct ModelArrays {
  ParameterLayout layout;
  std::shared_ptr<float> weights;
  std::shared_ptr<float> gradients;

  // Batch norm's running statistics, which are neither summed nor optimised.
  ParameterLayout buffer_layout;
  std::shared_ptr<float> buffers;
};

}  // namespace ddp
