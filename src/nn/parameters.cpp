#include "nn/parameters.h"

#include <algorithm>
#include <cmath>

#include "util/error.h"
#include "util/random.h"

namespace ddp {
namespace {

int64_t element_count(const std::vector<int64_t>& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

// Any tensor as (rows, cols, taps).
struct Extents {
  explicit Extents(const std::vector<int64_t>& shape)
      : rows(shape.size() > 1 ? shape[0] : 1),
        cols(shape.empty() ? 1 : shape[shape.size() > 1 ? 1 : 0]),
        taps(element_count(shape) / rows / cols),
        stride(shape.size() == 4 ? cols * taps : row_stride(static_cast<int>(cols))) {}

  int64_t rows;
  int64_t cols;
  int64_t taps;
  int64_t stride;
};

// Calls visit(index in PyTorch's order, index in the array).
template <class Visit>
void for_each_element(const ParameterLayout::Parameter& parameter, const Visit& visit) {
  const auto [rows, cols, taps, stride] = Extents(parameter.shape);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t t = 0; t < taps; ++t) {
      for (int64_t c = 0; c < cols; ++c) {
        visit((r * cols + c) * taps + t, parameter.offset + r * stride + t * cols + c);
      }
    }
  }
}

float draw(Init init, const Random& random, uint64_t i) {
  if (init.kind == Init::constant) return init.size;
  if (init.kind == Init::uniform) return init.size * (2 * random.uniform(i) - 1);
  // Box and Muller's. In doubles, so that the ranks' maths libraries agree on the float.
  const double radius = std::sqrt(-2 * std::log(1.0 - random.uniform(2 * i)));
  return static_cast<float>(init.size * radius * std::cos(2 * M_PI * random.uniform(2 * i + 1)));
}

Tensor blank_tensor(const std::vector<int64_t>& shape) {
  return {shape, std::vector<float>(element_count(shape)), /*is_count=*/shape.empty()};
}

}  // namespace

size_t ParameterLayout::add(std::string name, std::vector<int64_t> shape, Init init) {
  constexpr size_t kAlignment = 256 / sizeof(float);
  const Extents extents(shape);
  parameters_.push_back({std::move(name), std::move(shape), init, size_});
  size_ += (extents.rows * extents.stride + kAlignment - 1) / kAlignment * kAlignment;
  return parameters_.back().offset;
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
    std::vector<float>& values = (tensors[parameter.name] = blank_tensor(parameter.shape)).values;
    for (size_t i = 0; i < values.size(); ++i) values[i] = draw(parameter.init, random, i);
  }
  return tensors;
}

Tensors ParameterLayout::export_tensors(Backend& backend, const float* array) const {
  std::vector<float> host(size_);
  backend.download(host.data(), array, size_ * sizeof(float));
  Tensors tensors;
  for (const Parameter& parameter : parameters_) {
    Tensor& tensor = tensors[parameter.name] = blank_tensor(parameter.shape);
    for_each_element(parameter, [&](size_t i, size_t at) { tensor.values[i] = host[at]; });
  }
  return tensors;
}

void ParameterLayout::import_tensors(Backend& backend, const Tensors& tensors, float* array) const {
  std::vector<float> host(size_);
  for (const Parameter& parameter : parameters_) {
    const auto found = tensors.find(parameter.name);
    if (found == tensors.end() && parameter.shape.empty()) continue;  // as old files lack counts
    if (found == tensors.end()) {
      throw bad_input("it has no tensor {}{}", parameter.name,
                      tensors.empty() ? "" : ", but names such as " + tensors.rbegin()->first);
    }
    const Tensor& tensor = found->second;
    if (tensor.shape != parameter.shape) {
      throw bad_input("its {} has shape {} where the model's has {}", parameter.name, tensor.shape,
                      parameter.shape);
    }
    for_each_element(parameter, [&](size_t i, size_t at) { host[at] = tensor.values[i]; });
  }
  for (const auto& tensor : tensors) {
    if (std::ranges::count(parameters_, tensor.first, &Parameter::name) == 0) {
      throw bad_input("its tensor {} has no place in the model", tensor.first);
    }
  }
  backend.upload(array, host.data(), size_ * sizeof(float));
}

Tensors ParameterLayout::take_own(Tensors& all) const {
  Tensors own;
  for (const Parameter& parameter : parameters_) own.insert(all.extract(parameter.name));
  return own;
}

}  // namespace ddp
