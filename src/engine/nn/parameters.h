#pragma once

#include <vector>

#include "engine/core/state_dict.h"
#include "engine/ops/backend.h"

namespace ddp {

// Where each named tensor lies in a flat array. Weights, gradients and the optimizer's moments are
// arrays of this one layout, so an all-reduce or an update is one pass over one array.
class ParameterLayout {
 public:
  struct Parameter {
    std::string name;
    std::vector<int64_t> shape;  // PyTorch's
    Init init{};
    bool decays = shape.size() > 1;  // unless the update rule decays all
    bool is_transposed = false;      // a matrix whose rows here are PyTorch's columns
    int number = 0;                  // its index among the model's, which keys its first weights
    size_t offset = 0;
    size_t end = 0;
    int stride = 0;  // of its rows, once it is placed

    // As it is stored: four dimensions with the channels last, and more than four as a matrix.
    Tensor at(void* data) const;
  };

  // Those of one shape, joined along their first dimension.
  static Parameter stacked(const std::vector<Parameter>& parts);

  // Returns it with its place. A name that is known gets the place that it has, which ties weights.
  // Several of one shape lie with no gap between them, and are returned stacked.
  Parameter add(std::vector<Parameter> parts, int stride);
  const std::vector<Parameter>& parameters() const { return parameters_; }

  // In floats, padding included.
  size_t size() const { return size_; }
  int64_t parameter_count() const;

  // The first weights, for the host to read or straight into an array in backend memory.
  StateDict random_tensors(uint64_t seed) const;
  void draw(Backend& backend, uint64_t seed, float* array) const;

  // Between an array in backend memory and PyTorch's tensors. Exported ones show the array as it
  // is when they are read. Import refuses any that do not fit.
  StateDict export_tensors(const Downloader& download, const float* array) const;
  void import_tensors(Backend& backend, const StateDict& tensors, float* array) const;

  // Removes this layout's tensors from `all`, and returns them.
  StateDict take_own(StateDict& all) const;

 private:
  std::vector<Parameter> parameters_;
  std::map<std::string, size_t> indices_;  // by name
  size_t size_ = 0;
};

// Layers add to the layouts, and the model then allocates the arrays.
struct ModelArrays {
  ParameterLayout layout;
  std::shared_ptr<float> weights;
  std::shared_ptr<float> gradients;
  int loss_floats = 1;  // the loss and its logged terms lie behind the last gradient

  // Batch norm's running statistics, which are neither all-reduced nor optimised.
  ParameterLayout buffer_layout;
  std::shared_ptr<float> buffers;

  // Parameters that are not trained, and so need neither gradients nor moments.
  ParameterLayout frozen_layout;
  std::shared_ptr<float> frozen;

  // Another model's tensors, such as a teacher's. They are no part of this one, and never saved.
  ParameterLayout constant_layout;
  std::shared_ptr<float> constants;

  // Under mixed precision, products read these copies, so that no step has to cast a weight. Each
  // is allocated if a list reads it.
  bool may_have_bf16_copies = false;
  std::shared_ptr<float> bf16_weights, bf16_frozen, bf16_constants;

  // These take the weights, the buffers and the frozen parameters.
  StateDict export_tensors(const Downloader& download) const;
  void import_tensors(Backend& backend, StateDict tensors) const;
};

}  // namespace ddp
