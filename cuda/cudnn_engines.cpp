#include "cuda/cudnn_engines.h"

#include <algorithm>

#include "engine/core/error.h"

namespace ddp::cuda {
namespace {

// The operation of one direction, and its names for what all three take.
struct Direction {
  cudnnBackendDescriptorType_t kind;
  Descriptor::Name operands[3];
  Descriptor::Name window;
  Descriptor::Name alpha;
  Descriptor::Name beta;
};

// Indexed by the operand that is the output.
constexpr Direction kDirections[]{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY},
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     {CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA}};

Descriptor describe_tensor(const Convolution& convolution, ConvolutionTensor operand) {
  const auto [n, c, h, w] = convolution.shape(operand);
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           convolution.is_bf16() ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, {n, c, h, w})
      .set(CUDNN_ATTR_TENSOR_STRIDES, {h * w * c, 1, w * c, c})
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, int64_t{operand})
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, int64_t{32})
      .finalize();
}

Descriptor describe_window(Window window) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, {1, 1})
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {window.stride, window.stride})
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {window.pad, window.pad})
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {window.pad, window.pad})
      .finalize();
}

Descriptor describe_graph(const Convolution& convolution, cudnnHandle_t handle) {
  const Direction& direction = kDirections[convolution.output];
  Descriptor operation(direction.kind);
  for (const ConvolutionTensor operand : {kX, kFilters, kY}) {
    operation.set(direction.operands[operand], describe_tensor(convolution, operand));
  }
  operation.set(direction.window, describe_window(convolution.window))
      .set(direction.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .set(direction.beta, CUDNN_TYPE_FLOAT, 0.0F)
      .finalize();
  Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  if (handle != nullptr) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle);
  return graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operation).finalize();
}

std::vector<Engine> rank_engines(const Descriptor& graph, cudnnBackendHeurMode_t mode,
                                 [[maybe_unused]] const Descriptor* gpu_properties) {
  Descriptor ranking(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
#if CUDNN_VERSION >= 90800
  if (gpu_properties != nullptr) ranking.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *gpu_properties);
#endif
  ranking.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode)
      .finalize();
  const auto results = CUDNN_ATTR_ENGINEHEUR_RESULTS;
  const size_t count = ranking.read(results, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  std::vector<Engine> engines;
  if (count == 0) return engines;
  for (const Descriptor& config :
       ranking.read(results, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
    std::vector<cudnnBackendNumericalNote_t> notes(64);  // a newer library knows more kinds
    const Descriptor engine =
        config.read(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
    notes.resize(engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                             notes.size(), notes.data()));
    engines.push_back({config, notes});
  }
  return engines;
}

}  // namespace

void check(cudnnStatus_t status, const char* doing) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw failure("cuDNN failed while {}: {}.", doing, cudnnGetErrorString(status))
      .with(advice::kDebugCudnn, "CUDNN_LOGLEVEL_DBG=2 with CUDNN_LOGDEST_DBG=stderr shows why");
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t kind) {
  cudnnBackendDescriptor_t made = nullptr;
  check(cudnnBackendCreateDescriptor(kind, &made), "making a descriptor");
  handle_.reset(made, Release<cudnnBackendDestroyDescriptor>());
}

Descriptor& Descriptor::set(Name name, Type type, size_t count, const void* values) {
  check(cudnnBackendSetAttribute(get(), name, type, static_cast<int64_t>(count), values),
        "describing a convolution");
  return *this;
}

Descriptor& Descriptor::set(Name name, const Descriptor& part) {
  parts_.push_back(std::make_shared<Descriptor>(part));
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
}

Descriptor& Descriptor::finalize() {
  check(cudnnBackendFinalize(get()), "checking a convolution");
  return *this;
}

size_t Descriptor::read(Name name, Type type, size_t most, void* values) const {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(get(), name, type, static_cast<int64_t>(most), &count, values),
        "choosing an engine");
  return count;
}

std::vector<Descriptor> Descriptor::read(Name name, cudnnBackendDescriptorType_t kind,
                                         size_t most) const {
  std::vector<Descriptor> all;
  std::vector<cudnnBackendDescriptor_t> blanks;
  while (all.size() < most) {
    Descriptor& blank = all.emplace_back(kind);
    blank.parts_.push_back(std::make_shared<Descriptor>(*this));
    blanks.push_back(blank.get());
  }
  const size_t count = read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, blanks.data());
  all.erase(all.begin() + std::min(count, most), all.end());
  return all;
}

std::array<int64_t, 4> Convolution::shape(ConvolutionTensor operand) const {
  if (operand == kFilters)
    return {y.cols(), x.cols(), window.size, is_one_column ? 1 : window.size};
  const Tensor& images = operand == kX ? x : y;
  return {images.count(), images.cols(), images.height(), images.width()};
}

size_t Convolution::size(ConvolutionTensor operand) const {
  const auto [n, c, h, w] = shape(operand);
  return n * c * h * w;
}

bool Engine::is(cudnnBackendNumericalNote_t note) const {
  return std::find(notes.begin(), notes.end(), note) != notes.end();
}

bool find_engine(const Convolution& convolution, cudnnHandle_t handle,
                 const Descriptor* gpu_properties,
                 const std::function<bool(const Engine&)>& accept) {
  const Descriptor graph = describe_graph(convolution, handle);
  for (const bool on_tensor_cores : {true, false}) {
    if (on_tensor_cores && convolution.precision == Precision::fp32) continue;  // they round
    for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      for (const Engine& engine : rank_engines(graph, mode, gpu_properties)) {
        if (engine.is(CUDNN_NUMERICAL_NOTE_TENSOR_CORE) == on_tensor_cores &&
            !engine.is(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
            !engine.is(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
            !engine.is(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) && accept(engine)) {
          return true;
        }
      }
    }
  }
  return false;
}

}  // namespace ddp::cuda
