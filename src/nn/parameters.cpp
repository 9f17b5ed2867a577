#include "nn/parameters.h"

#include <algorithm>
#include <cmath>

#include "util/error.h"
#include "util/random.h"

namespace ddp {

Matrix ParameterLayout::Parameter::in(float* array) const {
  return {array + offset, static_cast<int>(shape.size() == 1 ? 1 : shape[0]),
          static_cast<int>(shape.back())};
}

namespace {

int64_t element_count(const std::vector<int64_t>& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

}  // namespace

ParameterLayout::Parameter ParameterLayout::add(std::string name, std::vector<int64_t> shape,
                                                int fan_in) {
  constexpr size_t kAlignment = 256 / sizeof(float);
  const size_t floats =
      element_count(shape) / shape.back() * row_stride(static_cast<int>(shape.back()));
  parameters_.push_back({std::move(name), std::move(shape), fan_in, size_});
  size_ += (floats + kAlignment - 1) / kAlignment * kAlignment;
  return parameters_.back();
}

int64_t ParameterLayout::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += element_count(parameter.shape);
  return count;
}

Tensors ParameterLayout::random_tensors(uint64_t seed) const {
  Tensors tensors;
  for (const Parameter& parameter : parameters_) {
    const Random random(seed, Purpose::weights, tensors.size());
    const float bound = 1 / std::sqrt(static_cast<float>(parameter.fan_in));
    std::vector<float> values(element_count(parameter.shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = bound * (2 * random.uniform(i) - 1);
    tensors[parameter.name] = {parameter.shape, std::move(values)};
  }
  return tensors;
}

Tensors ParameterLayout::export_tensors(Backend& backend, const float* array) const {
  std::vector<float> host(size_);
  backend.download(host.data(), array, size_ * sizeof(float));
  Tensors tensors;
  for (const Parameter& parameter : parameters_) {
    Tensor& tensor = tensors[parameter.name] = {parameter.shape, {}};
    tensor.values.reserve(element_count(parameter.shape));
    const Matrix m = parameter.in(host.data());
    for (int r = 0; r < m.rows; ++r) tensor.values.insert(tensor.values.end(), m[r], m[r] + m.cols);
  }
  return tensors;
}

void ParameterLayout::import_tensors(Backend& backend, const Tensors& tensors, float* array) const {
  std::vector<float> host(size_);
  for (const Parameter& parameter : parameters_) {
    const auto found = tensors.find(parameter.name);
    if (found == tensors.end()) {
      throw bad_input("it has no tensor {}{}", parameter.name,
                      tensors.empty() ? "" : ", but names such as " + tensors.rbegin()->first);
    }
    const Tensor& tensor = found->second;
    if (tensor.shape != parameter.shape) {
      throw bad_input("its {} has shape {} where the model's has {}", parameter.name, tensor.shape,
                      parameter.shape);
    }
    const Matrix m = parameter.in(host.data());
    for (int r = 0; r < m.rows; ++r) std::copy_n(&tensor.values[int64_t{r} * m.cols], m.cols, m[r]);
  }
  for (const auto& tensor : tensors) {
    if (std::ranges::count(parameters_, tensor.first, &Parameter::name) == 0) {
      throw bad_input("its tensor {} has no place in the model", tensor.first);
    }
  }
  backend.upload(array, host.data(), size_ * sizeof(float));
}

}  // namespace ddp
