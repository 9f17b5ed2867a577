#include "engine/nn/parameters.h"

#include <algorithm>
#include <cmath>

#include "engine/core/error.h"
#include "engine/core/random.h"

namespace ddp {
namespace {

using Parameter = ParameterLayout::Parameter;

int64_t element_count(std::span<const int64_t> shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

// A stored tensor as rows that each hold one run of PyTorch's order. Only a filter's is shuffled.
struct Extents {
  explicit Extents(const Tensor& stored)
      : taps(stored.rank == 4 ? stored.area() : 1),
        rows(stored.rows() / taps),
        cols(stored.cols()),
        stride(stored.stride * taps) {}

  // Calls visit(i, where it lies from the tensor's start) for `count` elements in PyTorch's order.
  template <class Visit>
  void for_each_offset(int64_t first, int64_t count, const Visit& visit) const {
    for (int64_t i = 0; i < count;) {
      const int64_t row = (first + i) / width() * stride;
      const int64_t begin = (first + i) % width();
      const int64_t end = std::min(width(), begin + count - i);
      if (taps == 1) {
        for (int64_t c = begin; c < end; ++c) visit(i++, row + c);
        continue;
      }
      for (int64_t within = begin, c = begin / taps, tap = begin % taps; within < end; ++within) {
        visit(i++, row + tap * cols + c);
        tap = tap + 1 < taps ? tap + 1 : 0;
        c += tap == 0 ? 1 : 0;
      }
    }
  }
  int64_t width() const { return cols * taps; }
  bool is_in_pytorchs_order() const { return taps == 1 && (stride == cols || rows == 1); }

  int64_t taps;
  int64_t rows;
  int64_t cols;
  int64_t stride;
};

void export_rows(const Downloader& download, const Extents& extents, const float* tensor,
                 int64_t first, std::span<float> values) {
  if (extents.is_in_pytorchs_order())
    return download(values.data(), tensor + first, values.size_bytes());
  const int64_t first_row = first / extents.width();
  const int64_t rows = (first + std::ssize(values) - 1) / extents.width() + 1 - first_row;
  std::vector<float> host(rows * extents.stride);
  download(host.data(), tensor + first_row * extents.stride, host.size() * sizeof(float));
  extents.for_each_offset(first % extents.width(), std::ssize(values),
                          [&](int64_t i, int64_t offset) { values[i] = host[offset]; });
}

void import_rows(Backend& backend, const Extents& extents, const LazyTensor& from, float* tensor) {
  const int64_t most = std::max<int64_t>(LazyTensor::kPiece / extents.stride, 1);
  std::vector<float> values;
  std::vector<float> host;
  for (int64_t row = 0; row < extents.rows; row += most) {
    const int64_t rows = std::min(most, extents.rows - row);
    values.resize(rows * extents.width());
    from.read(row * extents.width(), values);
    if (extents.is_in_pytorchs_order()) {
      backend.upload(tensor + row * extents.stride, values.data(), values.size() * sizeof(float));
      continue;
    }
    host.resize(rows * extents.stride);
    extents.for_each_offset(0, std::ssize(values),
                            [&](int64_t i, int64_t offset) { host[offset] = values[i]; });
    backend.upload(tensor + row * extents.stride, host.data(), host.size() * sizeof(float));
  }
}

// In bands of rows, whose cache lines serve neighbouring columns.
std::vector<float> transposed_values(const LazyTensor& matrix) {
  constexpr int64_t kBand = 16;
  const int64_t rows = matrix.shape[0];
  const int64_t cols = matrix.shape[1];
  std::vector<float> all(rows * cols);
  std::vector<float> band;
  for (int64_t first = 0; first < rows; first += kBand) {
    const int64_t height = std::min(kBand, rows - first);
    band.resize(height * cols);
    matrix.read(first * cols, band);
    for (int64_t c = 0; c < cols; ++c) {
      for (int64_t r = 0; r < height; ++r) all[c * rows + first + r] = band[r * cols + c];
    }
  }
  return all;
}

// Each of its pieces needs all of the matrix, which is therefore kept from the first to the last.
LazyTensor transposed(const LazyTensor& matrix) {
  const auto kept = std::make_shared<std::vector<float>>();
  return {{matrix.shape[1], matrix.shape[0]}, [=](int64_t first, std::span<float> values) {
            if (first == 0 || kept->empty()) *kept = transposed_values(matrix);
            std::copy_n(kept->begin() + first, values.size(), values.begin());
            if (first + std::ssize(values) == matrix.size()) *kept = std::vector<float>();
          }};
}

Tensor unpadded(void* data, const std::vector<int64_t>& shape) {
  const auto extent = [&](size_t i) { return static_cast<int>(shape[i]); };
  if (shape.size() == 4) return {data, {extent(0), extent(2), extent(3), extent(1)}};
  if (shape.size() == 3) return {data, {extent(0), extent(1), extent(2)}};
  if (shape.size() < 2) return {data, {static_cast<int>(element_count(shape))}};
  const int cols = extent(shape.size() - 1);
  return {data, {static_cast<int>(element_count(shape) / cols), cols}};
}

}  // namespace

Tensor Parameter::at(void* data) const {
  const Tensor rows = unpadded(data, is_transposed ? std::vector{shape[1], shape[0]} : shape);
  return stride != 0 ? rows.with_stride(stride) : rows;
}

Parameter ParameterLayout::stacked(const std::vector<Parameter>& parts) {
  Parameter whole = parts.front();
  if (parts.size() > 1) whole.shape[0] *= std::ssize(parts);
  return whole;
}

Parameter ParameterLayout::add(std::vector<Parameter> parts, int stride) {
  const auto known = indices_.find(parts.front().name);
  Parameter whole = stacked(parts);
  whole.stride = stride;
  whole.offset = known != indices_.end() ? parameters_[known->second].offset : size_;
  const size_t blocks = (whole.at(nullptr).size() + kParameterBlock - 1) / kParameterBlock;
  whole.end = whole.offset + blocks * kParameterBlock;

  for (size_t offset = whole.offset; Parameter & part : parts) {
    const bool is_part_of_a_row = parts.size() > 1 && part.shape.size() == 1;
    part.stride = is_part_of_a_row ? static_cast<int>(part.shape[0]) : stride;
    part.offset = offset;
    offset += part.at(nullptr).size();
    part.end = &part == &parts.back() ? whole.end : offset;
    const auto [index, is_new] = indices_.emplace(part.name, parameters_.size());
    const Parameter& placed = is_new ? parameters_.emplace_back(part) : parameters_[index->second];
    if (placed.shape != part.shape || placed.offset != part.offset || placed.end != part.end)
      throw failure("the model has {} with two shapes", part.name);
  }
  size_ = std::max(size_, whole.end);
  return whole;
}

int64_t ParameterLayout::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += element_count(parameter.shape);
  return count;
}

StateDict ParameterLayout::random_tensors(uint64_t seed) const {
  StateDict tensors;
  for (const Parameter& parameter : parameters_) {
    const auto read = [init = parameter.init,
                       random = Random(seed, Purpose::weights, parameter.number)](
                          int64_t first, std::span<float> values) {
      for (size_t i = 0; i < values.size(); ++i) values[i] = init.draw(random, first + i);
    };
    tensors[parameter.name] = {parameter.shape, read, parameter.init.kind == Init::count};
  }
  return tensors;
}

void ParameterLayout::draw(Backend& backend, uint64_t seed, float* array) const {
  for (const Parameter& parameter : parameters_) {
    backend.run(DrawWeights{.init = parameter.init,
                            .random = Random(seed, Purpose::weights, parameter.number),
                            .weights = parameter.at(array + parameter.offset),
                            .is_transposed = parameter.is_transposed});
  }
}

StateDict ParameterLayout::export_tensors(const Downloader& download, const float* array) const {
  StateDict tensors;
  for (const Parameter& parameter : parameters_) {
    LazyTensor stored{parameter.shape,
                      std::bind_front(export_rows, download, Extents(parameter.at(nullptr)),
                                      array + parameter.offset),
                      parameter.init.kind == Init::count};
    if (parameter.is_transposed) std::ranges::reverse(stored.shape);
    tensors[parameter.name] = parameter.is_transposed ? transposed(stored) : stored;
  }
  return tensors;
}

void ParameterLayout::import_tensors(Backend& backend, const StateDict& tensors,
                                     float* array) const {
  for (const Parameter& parameter : parameters_) {
    const auto found = tensors.find(parameter.name);
    if (found == tensors.end() && parameter.init.kind == Init::count)
      continue;  // old files lack it
    if (found == tensors.end()) {
      throw bad_input("it has no tensor {}{}", parameter.name,
                      tensors.empty() ? "" : ", but names such as " + tensors.rbegin()->first);
    }
    const LazyTensor& tensor = found->second;
    if (tensor.shape != parameter.shape) {
      throw bad_input("its {} has shape {} where the model's has {}", parameter.name, tensor.shape,
                      parameter.shape);
    }
    import_rows(backend, Extents(parameter.at(nullptr)),
                parameter.is_transposed ? transposed(tensor) : tensor, array + parameter.offset);
  }
  for (const auto& tensor : tensors) {
    if (!indices_.contains(tensor.first)) {
      throw bad_input("its tensor {} has no place in the model", tensor.first);
    }
  }
}

StateDict ParameterLayout::take_own(StateDict& all) const {
  StateDict own;
  for (const Parameter& parameter : parameters_) own.insert(all.extract(parameter.name));
  return own;
}

StateDict ModelArrays::export_tensors(const Downloader& download) const {
  StateDict tensors = layout.export_tensors(download, weights.get());
  tensors.merge(buffer_layout.export_tensors(download, buffers.get()));
  tensors.merge(frozen_layout.export_tensors(download, frozen.get()));
  return tensors;
}

void ModelArrays::import_tensors(Backend& backend, StateDict tensors) const {
  const StateDict statistics = buffer_layout.take_own(tensors);
  frozen_layout.import_tensors(backend, frozen_layout.take_own(tensors), frozen.get());
  layout.import_tensors(backend, tensors, weights.get());
  buffer_layout.import_tensors(backend, statistics, buffers.get());
}

}  // namespace ddp
