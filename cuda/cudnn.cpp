// Convolutions by cuDNN: channels last, and deterministic.
#include <cudnn.h>

#include <array>
#include <map>

#include "cuda/convolver.h"
#include "cuda/image_kernels.h"
#include "util/error.h"

namespace ddp::cuda {
namespace {

constexpr float kOne = 1;
constexpr float kZero = 0;
constexpr size_t kLargestWorkspace = size_t{1} << 30;

void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw failure(
      "cuDNN failed while {}: {}. CUDNN_LOGLEVEL_DBG=2 with CUDNN_LOGDEST_DBG=stderr shows why; a "
      "lower --batch_size may help.",
      doing, cudnnGetErrorString(status));
}

template <auto Destroy, class Handle>
Owned<Handle, Destroy> create(cudnnStatus_t (*make)(Handle*)) {
  Handle handle = nullptr;
  check(make(&handle), "starting");
  return Owned<Handle, Destroy>(handle);
}

auto describe(Images x, cudnnDataType_t type) {
  auto tensor = create<cudnnDestroyTensorDescriptor>(cudnnCreateTensorDescriptor);
  check(cudnnSetTensor4dDescriptor(tensor.get(), CUDNN_TENSOR_NHWC, type, x.count, x.channels,
                                   x.height, x.width),
        "describing images");
  return tensor;
}

// An algorithm, and the arithmetic with which cuDNN ranked it.
template <class Algorithm>
struct Choice {
  Algorithm algorithm{};
  cudnnMathType_t math{};
};

enum Pass { kForward, kToWeights, kToWeightsAndInput };

// All that one pass needs for one shape.
struct Plan {
  Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor> x;
  Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor> y;
  Owned<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor> filters;
  Owned<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor> window;
  Choice<cudnnConvolutionFwdAlgo_t> forward;
  Choice<cudnnConvolutionBwdDataAlgo_t> to_input;
  Choice<cudnnConvolutionBwdFilterAlgo_t> to_weights;

  std::shared_ptr<void> memory;  // a graph keeps its address, so the plan keeps it alive
  size_t workspace_bytes = 0;    // at its start
  // After that, the bf16 copies. Null where the plan works on fp32.
  Bf16* x_copy = nullptr;
  Bf16* y_copy = nullptr;
  Bf16* filters_copy = nullptr;

  void set_math(cudnnMathType_t math) const {
    check(cudnnSetConvolutionMathType(window.get(), math), "choosing its arithmetic");
  }

  // Sets the choice's arithmetic, for the call that gets its algorithm.
  template <class Algorithm>
  Algorithm use(Choice<Algorithm> choice) const {
    set_math(choice.math);
    return choice.algorithm;
  }
};

class Cudnn final : public Convolver {
 public:
  Cudnn(Backend& backend, const Stream& stream, Precision precision)
      : backend_(backend),
        stream_(stream.get()),
        precision_(precision),
        handle_(create<cudnnDestroy>(cudnnCreate)) {
    check(cudnnSetStream(handle_.get(), stream_), "taking its stream");
  }

  void forward(const ConvParams& layer, Images x, Images y) override {
    const Plan& plan = plan_for(kForward, layer, x, y);
    const void* input = narrowed(x.data, x.size(), plan.x_copy);
    const void* filters = narrowed(layer.weight, layer.weight_count(x, y), plan.filters_copy);
    write(y.data, y.size(), plan.y_copy, /*keep=*/false, [&](const float* beta, void* out) {
      return cudnnConvolutionForward(
          handle_.get(), &kOne, plan.x.get(), input, plan.filters.get(), filters, plan.window.get(),
          plan.use(plan.forward), plan.memory.get(), plan.workspace_bytes, beta, plan.y.get(), out);
    });
  }

  void backward(const ConvParams& layer, Images x, Images dy, Images dx, bool accumulate) override {
    const Plan& plan = plan_for(dx.data != nullptr ? kToWeightsAndInput : kToWeights, layer, x, dy);
    const size_t weights = layer.weight_count(x, dy);
    const void* input = narrowed(x.data, x.size(), plan.x_copy);
    const void* gradient = narrowed(dy.data, dy.size(), plan.y_copy);
    write(layer.dweight, weights, plan.filters_copy, accumulate, [&](const float* beta, void* out) {
      return cudnnConvolutionBackwardFilter(handle_.get(), &kOne, plan.x.get(), input, plan.y.get(),
                                            gradient, plan.window.get(), plan.use(plan.to_weights),
                                            plan.memory.get(), plan.workspace_bytes, beta,
                                            plan.filters.get(), out);
    });
    if (dx.data == nullptr) return;
    const void* filters = narrowed(layer.weight, weights, plan.filters_copy);
    write(dx.data, dx.size(), plan.x_copy, /*keep=*/false, [&](const float* beta, void* out) {
      return cudnnConvolutionBackwardData(handle_.get(), &kOne, plan.filters.get(), filters,
                                          plan.y.get(), gradient, plan.window.get(),
                                          plan.use(plan.to_input), plan.memory.get(),
                                          plan.workspace_bytes, beta, plan.x.get(), out);
    });
  }

 private:
  const void* narrowed(const float* values, size_t count, Bf16* copy) const {
    if (copy == nullptr) return values;
    narrow(stream_, values, count, copy);
    return copy;
  }

  // values = (keep ? values : 0) + what convolve(beta, out) gives, through the copy if there is
  // one.
  template <class Convolve>
  void write(float* values, size_t count, Bf16* copy, bool keep, const Convolve& convolve) const {
    if (copy == nullptr) return check(convolve(keep ? &kOne : &kZero, values), "convolving");
    check(convolve(&kZero, copy), "convolving");
    widen(stream_, copy, count, keep, values);
  }

  // A step runs eagerly before it is captured, so no plan is made within a capture.
  const Plan& plan_for(Pass pass, const ConvParams& layer, Images x, Images y) {
    const Window window = layer.window;
    const std::array key{x.count,       x.height,   x.width,
                         x.channels,    y.channels, window.size,
                         window.stride, window.pad, static_cast<int>(pass)};
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;

    // Tensor cores take bf16 eight channels at a time. A first layer has too few, and gets TF32.
    const bool bf16 = precision_ == Precision::bf16 && x.channels % 8 == 0;
    Plan plan = describe_all(window, x, y, bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT);
    choose_algorithms(pass, plan);

    size_t bytes = plan.workspace_bytes;
    const auto place = [&](size_t count) {
      const size_t offset = (bytes + 255) / 256 * 256;
      bytes = offset + (bf16 ? count * sizeof(Bf16) : 0);
      return offset / sizeof(Bf16);
    };
    const std::array offsets{place(x.size()), place(y.size()), place(layer.weight_count(x, y))};
    if (!memory_ || bytes > memory_bytes_) {
      memory_ = backend_.allocate(bytes);
      memory_bytes_ = bytes;
    }
    plan.memory = memory_;
    if (auto* copies = static_cast<Bf16*>(memory_.get()); bf16) {
      plan.x_copy = copies + offsets[0];
      plan.y_copy = copies + offsets[1];
      plan.filters_copy = copies + offsets[2];
    }
    return plans_[key] = std::move(plan);
  }

  Plan describe_all(Window window, Images x, Images y, cudnnDataType_t type) const {
    Plan plan;
    plan.x = describe(x, type);
    plan.y = describe(y, type);
    plan.filters = create<cudnnDestroyFilterDescriptor>(cudnnCreateFilterDescriptor);
    check(cudnnSetFilter4dDescriptor(plan.filters.get(), type, CUDNN_TENSOR_NHWC, y.channels,
                                     x.channels, window.size, window.size),
          "describing filters");
    plan.window = create<cudnnDestroyConvolutionDescriptor>(cudnnCreateConvolutionDescriptor);
    check(cudnnSetConvolution2dDescriptor(plan.window.get(), window.pad, window.pad, window.stride,
                                          window.stride, 1, 1, CUDNN_CROSS_CORRELATION,
                                          CUDNN_DATA_FLOAT),
          "describing a convolution");
    return plan;
  }

  void choose_algorithms(Pass pass, Plan& plan) const {
    if (pass == kForward) {
      plan.forward = choose<cudnnConvolutionFwdAlgoPerf_t>(
          plan, cudnnGetConvolutionForwardAlgorithm_v7, cudnnGetConvolutionForwardWorkspaceSize,
          plan.x.get(), plan.filters.get(), plan.y.get());
      return;
    }
    plan.to_weights = choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
        plan, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
        cudnnGetConvolutionBackwardFilterWorkspaceSize, plan.x.get(), plan.y.get(),
        plan.filters.get());
    if (pass == kToWeights) return;
    plan.to_input =
        choose<cudnnConvolutionBwdDataAlgoPerf_t>(plan, cudnnGetConvolutionBackwardDataAlgorithm_v7,
                                                  cudnnGetConvolutionBackwardDataWorkspaceSize,
                                                  plan.filters.get(), plan.y.get(), plan.x.get());
  }

  // The first of cuDNN's ranking, for making c from a and b, that gives the same bits in every run.
  // The ranking is a heuristic: timing the algorithms would let runs and ranks differ.
  template <class Ranked, class Rank, class Measure, class A, class B, class C>
  Choice<decltype(Ranked::algo)> choose(Plan& plan, Rank rank, Measure measure, A a, B b,
                                        C c) const {
    // Unlike cuBLAS, cuDNN rounds to TF32 unless it is told not to.
    const bool exact = precision_ == Precision::fp32;
    plan.set_math(exact ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH);
    std::array<Ranked, 16> ranking{};
    int count = 0;
    check(rank(handle_.get(), a, b, plan.window.get(), c, static_cast<int>(ranking.size()), &count,
               ranking.data()),
          "ranking its algorithms");
    for (int i = 0; i < count; ++i) {
      const Ranked& one = ranking[i];
      const bool too_coarse = one.mathType == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION ||  // to fp16
                              (exact && one.mathType == CUDNN_TENSOR_OP_MATH);
      if (one.status != CUDNN_STATUS_SUCCESS || one.determinism != CUDNN_DETERMINISTIC ||
          too_coarse)
        continue;
      const Choice<decltype(Ranked::algo)> choice{one.algo, exact ? CUDNN_FMA_MATH : one.mathType};
      size_t bytes = 0;
      const cudnnStatus_t status =
          measure(handle_.get(), a, b, plan.window.get(), c, plan.use(choice), &bytes);
      if (status != CUDNN_STATUS_SUCCESS || bytes > kLargestWorkspace) continue;
      plan.workspace_bytes = std::max(plan.workspace_bytes, bytes);
      return choice;
    }
    throw failure("cuDNN has no deterministic algorithm for a layer. Try a lower --batch_size.");
  }

  Backend& backend_;
  cudaStream_t stream_;
  Precision precision_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::array<int, 9>, Plan> plans_;
  std::shared_ptr<void> memory_;  // the largest so far, which later plans share
  size_t memory_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Convolver> make_convolver(Backend& backend, const Stream& stream,
                                          Precision precision) {
  return std::make_unique<Cudnn>(backend, stream, precision);
}

}  // namespace ddp::cuda
