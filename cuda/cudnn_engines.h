// A convolution as cuDNN's graph API describes it, and the engines that may run it.
#pragma once

#include <cudnn.h>

#include <array>
#include <vector>

#include "cuda/runtime.h"
#include "engine/ops/gpu.h"

namespace ddp::cuda {

void check(cudnnStatus_t status, const char* doing);

// The graph API has one kind of object. It is given attributes and finalized, and can then be asked
// for others. It keeps alive the descriptors that it was given.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t kind);
  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  Descriptor& set(Name name, Type type, size_t count, const void* values);
  Descriptor& set(Name name, const Descriptor& part);
  Descriptor& set(Name name, const std::vector<int64_t>& values) {
    return set(name, CUDNN_TYPE_INT64, values.size(), values.data());
  }
  template <class T>
  Descriptor& set(Name name, Type type, T value) {
    return set(name, type, 1, &value);
  }
  Descriptor& finalize();

  // Fills in up to `most` values, and returns how many.
  size_t read(Name name, Type type, size_t most, void* values) const;
  std::vector<Descriptor> read(Name name, cudnnBackendDescriptorType_t kind, size_t most) const;

 private:
  std::vector<std::shared_ptr<void>> parts_;
  std::shared_ptr<void> handle_;
};

// Each of a convolution's three directions computes one of these arrays from the other two. They
// are also the tensors' ids.
enum ConvolutionTensor { kX, kFilters, kY };

// Channels last, as are the filters.
struct Convolution {
  ConvolutionTensor output;
  Window window;
  Tensor x;
  Tensor y;
  Precision precision;
  bool is_one_column = false;  // the window is then as high as its size, and one pixel wide

  bool is_bf16() const { return x.type == Tensor::bf16; }         // and so are the other two
  std::array<int64_t, 4> shape(ConvolutionTensor operand) const;  // n, c, h, w
  size_t size(ConvolutionTensor operand) const;
};

struct Engine {
  Descriptor config;
  std::vector<cudnnBackendNumericalNote_t> notes;

  bool is(cudnnBackendNumericalNote_t note) const;
};

// Calls accept(engine) on those that give the same bits in every run and round no more than the
// precision allows, best first, until it returns true. Returns whether it did. The ranking is
// cuDNN's heuristic: timing the engines would let runs and ranks differ. It is for the GPU of
// `handle`, or if that is null for `gpu_properties`, which needs no driver.
bool find_engine(const Convolution& convolution, cudnnHandle_t handle,
                 const Descriptor* gpu_properties,
                 const std::function<bool(const Engine&)>& accept);

}  // namespace ddp::cuda
