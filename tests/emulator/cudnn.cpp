// cuDNN's convolutions, channels last. As there, the default arithmetic is TF32, and the algorithms
// that rank first may be unusable or differ from run to run.
#include <cudnn.h>

#include <array>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

struct cudnnContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

// Images, or filters: (n, h, w, c).
struct cudnnTensorStruct {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  ptrdiff_t n = 0;
  ptrdiff_t c = 0;
  ptrdiff_t h = 0;
  ptrdiff_t w = 0;

  size_t size() const { return n * c * h * w; }
  size_t bytes() const { return size() * (type == CUDNN_DATA_FLOAT ? 4 : 2); }
  ptrdiff_t at(ptrdiff_t i, ptrdiff_t row, ptrdiff_t col) const {
    return ((i * h + row) * w + col) * c;
  }
};

struct cudnnFilterStruct : cudnnTensorStruct {};

struct cudnnConvolutionStruct {
  int pad = 0;
  int stride = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace ddp::emulator {
namespace {

using Layout = cudnnTensorStruct;

// The same numbers serve all three directions.
enum Algorithm { kRacy = 0, kSound = 1, kUnsupported = 2, kGreedy = 3, kTensorCoresOnly = 4 };

cudnnStatus_t set_layout(Layout& layout, cudnnTensorFormat_t format, const Layout& wanted) {
  if (std::min({wanted.n, wanted.c, wanted.h, wanted.w}) < 1) return CUDNN_STATUS_BAD_PARAM;
  if (wanted.size() >= size_t{1} << 31) return CUDNN_STATUS_NOT_SUPPORTED;
  if (format != CUDNN_TENSOR_NHWC) fault("only channels last is emulated");
  if (wanted.type != CUDNN_DATA_FLOAT && wanted.type != CUDNN_DATA_BFLOAT16) {
    fault("only fp32 and bf16 tensors are emulated");
  }
  layout = wanted;
  return CUDNN_STATUS_SUCCESS;
}

std::vector<float> read_tensor(const Layout& layout, const void* data, int dropped) {
  if (reinterpret_cast<uintptr_t>(data) % 16 != 0) fault("misaligned tensor");
  touch(data, layout.bytes());
  std::vector<float> values(layout.size());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = layout.type == CUDNN_DATA_FLOAT
                    ? rounded(static_cast<const float*>(data)[i], dropped)
                    : std::bit_cast<float>(uint32_t{static_cast<const uint16_t*>(data)[i]} << 16);
  }
  return values;
}

void write_tensor(const Layout& layout, void* data, const std::vector<float>& values) {
  if (layout.type == CUDNN_DATA_FLOAT)
    return void(std::memcpy(data, values.data(), layout.bytes()));
  for (size_t i = 0; i < values.size(); ++i) {
    static_cast<uint16_t*>(data)[i] = std::bit_cast<uint32_t>(rounded(values[i], 16)) >> 16;
  }
}

struct Problem {
  enum Part { kX, kFilters, kY };
  std::array<Layout, 3> layouts;
  cudnnConvolutionStruct window;

  bool valid() const {
    const auto& [x, f, y] = layouts;
    const auto places = [&](ptrdiff_t extent, ptrdiff_t size) {
      return (extent + 2 * window.pad - size) / window.stride + 1;
    };
    return x.type == f.type && x.type == y.type && x.n == y.n && x.c == f.c && y.c == f.n &&
           y.h == places(x.h, f.h) && y.w == places(x.w, f.w);
  }

  cudnnStatus_t workspace(int algorithm, size_t* bytes) const {
    if (!valid()) return CUDNN_STATUS_BAD_PARAM;
    *bytes = algorithm == kGreedy ? size_t{1} << 36 : 4 * layouts[kY].size() + 1;
    return algorithm == kUnsupported ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
  }

  template <class Ranked>
  cudnnStatus_t rank(int most, int* count, Ranked* ranking) const {
    *count = 0;
    for (const int algorithm : {kRacy, kUnsupported, kGreedy, kTensorCoresOnly, kSound}) {
      if (*count == most) break;
      Ranked& entry = ranking[(*count)++];
      entry.algo = static_cast<decltype(entry.algo)>(algorithm);
      entry.status = workspace(algorithm, &entry.memory);
      entry.determinism = algorithm == kRacy ? CUDNN_NON_DETERMINISTIC : CUDNN_DETERMINISTIC;
      entry.mathType = algorithm == kTensorCoresOnly ? CUDNN_TENSOR_OP_MATH : CUDNN_DEFAULT_MATH;
    }
    return valid() ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_BAD_PARAM;
  }

  // Each direction makes one of the three arrays from the other two.
  void compute(Part made, std::array<std::vector<float>, 3>& arrays) const {
    const auto& [x, f, y] = layouts;
    for (ptrdiff_t pixel = 0; pixel < y.n * y.h * y.w; ++pixel) {
      for (ptrdiff_t tap = 0; tap < f.h * f.w; ++tap) {
        const ptrdiff_t row = pixel / y.w % y.h * window.stride - window.pad + tap / f.w;
        const ptrdiff_t col = pixel % y.w * window.stride - window.pad + tap % f.w;
        if (row < 0 || row >= x.h || col < 0 || col >= x.w) continue;
        float* in = &arrays[kX][x.at(pixel / y.w / y.h, row, col)];
        for (ptrdiff_t k = 0; k < y.c; ++k) {
          float* filter = &arrays[kFilters][f.at(k, 0, tap)];
          float& out = arrays[kY][pixel * y.c + k];
          if (made == kY) out += std::inner_product(in, in + x.c, filter, 0.0F);
          float* sum = made == kX ? in : filter;
          const float* term = made == kX ? filter : in;
          for (ptrdiff_t c = 0; made != kY && c < x.c; ++c) sum[c] += out * term[c];
        }
      }
    }
  }

  cudnnStatus_t run(cudnnHandle_t handle, Part made, std::array<const void*, 3> data, int algorithm,
                    void* scratch, size_t scratch_bytes, const void* alpha,
                    const void* beta) const {
    size_t needed = 0;
    if (const auto status = workspace(algorithm, &needed)) return status;
    if (algorithm == kTensorCoresOnly && window.math != CUDNN_TENSOR_OP_MATH)
      return CUDNN_STATUS_NOT_SUPPORTED;
    if (scratch_bytes < needed) return CUDNN_STATUS_BAD_PARAM;
    if (handle->gpu != current_gpu()) return CUDNN_STATUS_EXECUTION_FAILED;
    const int dropped = window.math == CUDNN_FMA_MATH || capability() < 80 ? 0 : 13;
    trace(layouts[kX].type == CUDNN_DATA_BFLOAT16 ? "bf16 convolution" : "convolution");
    // Both are read now, from the host's memory.
    const float scale = *static_cast<const float*>(alpha);
    const float keep = *static_cast<const float*>(beta);
    const auto work = [=, *this] {
      touch(scratch, needed);
      std::memset(scratch, 0xff, needed);
      std::array<std::vector<float>, 3> arrays;
      for (const int i : {kX, kFilters, kY})
        arrays[i] = read_tensor(layouts[i], data[i], i == made ? 0 : dropped);
      const std::vector<float> old =
          std::exchange(arrays[made], std::vector<float>(layouts[made].size()));
      compute(made, arrays);
      for (size_t i = 0; i < old.size(); ++i) {
        const float noise = algorithm == kRacy ? 1e-3F * static_cast<float>(chance()() % 3) : 0;
        arrays[made][i] = (scale + noise) * arrays[made][i] + (keep == 0 ? 0 : keep * old[i]);
      }
      write_tensor(layouts[made], const_cast<void*>(data[made]), arrays[made]);
      return true;
    };
    return enqueue(handle->stream, "launch", work) == cudaSuccess ? CUDNN_STATUS_SUCCESS
                                                                  : CUDNN_STATUS_EXECUTION_FAILED;
  }
};

template <class T>
cudnnStatus_t make_new(T** object) {
  *object = new T;
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t destroy(T* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace
}  // namespace ddp::emulator

using namespace ddp::emulator;
using TensorInfo = cudnnTensorDescriptor_t;
using FilterInfo = cudnnFilterDescriptor_t;
using WindowInfo = cudnnConvolutionDescriptor_t;

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (capturing()) fault("cuDNN starts within a capture");
  *handle = new cudnnContext{.gpu = current_gpu()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "refused by the emulator"; }
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return destroy(handle); }
cudnnStatus_t cudnnCreateTensorDescriptor(TensorInfo* tensor) { return make_new(tensor); }
cudnnStatus_t cudnnDestroyTensorDescriptor(TensorInfo tensor) { return destroy(tensor); }
cudnnStatus_t cudnnCreateFilterDescriptor(FilterInfo* filters) { return make_new(filters); }
cudnnStatus_t cudnnDestroyFilterDescriptor(FilterInfo filters) { return destroy(filters); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(WindowInfo* window) { return make_new(window); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(WindowInfo window) { return destroy(window); }

cudnnStatus_t cudnnSetTensor4dDescriptor(TensorInfo tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return set_layout(*tensor, format, {type, n, c, h, w});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(FilterInfo filters, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
  return set_layout(*filters, format, {type, k, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(WindowInfo window, int pad_h, int pad_w, int u, int v,
                                              int dilation_h, int dilation_w,
                                              cudnnConvolutionMode_t mode, cudnnDataType_t sums) {
  if (pad_h != pad_w || u != v || dilation_h != 1 || dilation_w != 1 ||
      mode != CUDNN_CROSS_CORRELATION || sums != CUDNN_DATA_FLOAT) {
    fault("this kind of convolution is not emulated");
  }
  window->pad = pad_h;
  window->stride = u;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(WindowInfo window, cudnnMathType_t math) {
  window->math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t /*handle*/, TensorInfo x,
                                                     FilterInfo f, WindowInfo window, TensorInfo y,
                                                     int most, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* ranking) {
  return Problem{{*x, *f, *y}, *window}.rank(most, count, ranking);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t /*handle*/, FilterInfo f, TensorInfo y, WindowInfo window, TensorInfo x, int most,
    int* count, cudnnConvolutionBwdDataAlgoPerf_t* ranking) {
  return Problem{{*x, *f, *y}, *window}.rank(most, count, ranking);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    cudnnHandle_t /*handle*/, TensorInfo x, TensorInfo y, WindowInfo window, FilterInfo f, int most,
    int* count, cudnnConvolutionBwdFilterAlgoPerf_t* ranking) {
  return Problem{{*x, *f, *y}, *window}.rank(most, count, ranking);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t /*handle*/, TensorInfo x,
                                                      FilterInfo f, WindowInfo window, TensorInfo y,
                                                      cudnnConvolutionFwdAlgo_t algorithm,
                                                      size_t* bytes) {
  return Problem{{*x, *f, *y}, *window}.workspace(algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(cudnnHandle_t /*handle*/, FilterInfo f,
                                                           TensorInfo y, WindowInfo window,
                                                           TensorInfo x,
                                                           cudnnConvolutionBwdDataAlgo_t algorithm,
                                                           size_t* bytes) {
  return Problem{{*x, *f, *y}, *window}.workspace(algorithm, bytes);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    cudnnHandle_t /*handle*/, TensorInfo x, TensorInfo y, WindowInfo window, FilterInfo f,
    cudnnConvolutionBwdFilterAlgo_t algorithm, size_t* bytes) {
  return Problem{{*x, *f, *y}, *window}.workspace(algorithm, bytes);
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void* alpha, TensorInfo x,
                                      const void* xs, FilterInfo f, const void* fs,
                                      WindowInfo window, cudnnConvolutionFwdAlgo_t algorithm,
                                      void* scratch, size_t bytes, const void* beta, TensorInfo y,
                                      void* ys) {
  return Problem{{*x, *f, *y}, *window}.run(handle, Problem::kY, {xs, fs, ys}, algorithm, scratch,
                                            bytes, alpha, beta);
}

cudnnStatus_t cudnnConvolutionBackwardData(cudnnHandle_t handle, const void* alpha, FilterInfo f,
                                           const void* fs, TensorInfo y, const void* ys,
                                           WindowInfo window,
                                           cudnnConvolutionBwdDataAlgo_t algorithm, void* scratch,
                                           size_t bytes, const void* beta, TensorInfo x, void* xs) {
  return Problem{{*x, *f, *y}, *window}.run(handle, Problem::kX, {xs, fs, ys}, algorithm, scratch,
                                            bytes, alpha, beta);
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void* alpha, TensorInfo x,
                                             const void* xs, TensorInfo y, const void* ys,
                                             WindowInfo window,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm,
                                             void* scratch, size_t bytes, const void* beta,
                                             FilterInfo f, void* fs) {
  return Problem{{*x, *f, *y}, *window}.run(handle, Problem::kFilters, {xs, fs, ys}, algorithm,
                                            scratch, bytes, alpha, beta);
}
