// cuDNN's graph API, for one convolution with channels last. As there, the engines that rank first
// may be unusable, round their inputs, or differ from run to run.
#include <cudnn.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

struct cudnnContext {
  int gpu = 0;
  cudaStream_t stream = nullptr;
};

namespace ddp::emulator {
namespace {

// Images, or filters: (n, h, w, c).
struct Layout {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  ptrdiff_t n = 0;
  ptrdiff_t c = 0;
  ptrdiff_t h = 0;
  ptrdiff_t w = 0;
  int64_t id = 0;
  int64_t alignment = 0;

  size_t size() const { return n * c * h * w; }
  size_t bytes() const { return size() * (type == CUDNN_DATA_FLOAT ? 4 : 2); }
  ptrdiff_t at(ptrdiff_t i, ptrdiff_t row, ptrdiff_t col) const {
    return ((i * h + row) * w + col) * c;
  }
};

std::vector<float> read_tensor(const Layout& layout, const void* data, int dropped) {
  if (reinterpret_cast<uintptr_t>(data) % layout.alignment != 0) fault("misaligned tensor");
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
  if (reinterpret_cast<uintptr_t>(data) % layout.alignment != 0) fault("misaligned tensor");
  touch(data, layout.bytes());
  if (layout.type == CUDNN_DATA_FLOAT)
    return void(std::memcpy(data, values.data(), layout.bytes()));
  for (size_t i = 0; i < values.size(); ++i) {
    static_cast<uint16_t*>(data)[i] = std::bit_cast<uint32_t>(rounded(values[i], 16)) >> 16;
  }
}

// An engine is a set of these.
enum Trait { kTensorCores = 1, kRacy = 2, kUnsupported = 4, kDownConverts = 8, kGreedy = 16 };

std::vector<int> ranking(int64_t mode) {
  if (mode == CUDNN_HEUR_MODE_FALLBACK) return {kRacy, 0};
  std::vector<int> engines{kRacy, kUnsupported, kGreedy};
  if (capability() < 80) return engines;
  for (const int other : {+kRacy, +kUnsupported, +kDownConverts, +kGreedy, 0}) {
    engines.push_back(kTensorCores | other);
  }
  return engines;
}

struct Problem {
  enum Part { kX, kFilters, kY };
  std::array<Layout, 3> layouts;
  struct {
    ptrdiff_t pad;
    ptrdiff_t stride;
  } window{};
  Part made = kY;
  int engine = 0;

  bool valid() const {
    const auto& [x, f, y] = layouts;
    const auto places = [&](ptrdiff_t extent, ptrdiff_t size) {
      return (extent + 2 * window.pad - size) / window.stride + 1;
    };
    return x.type == f.type && x.type == y.type && x.n == y.n && x.c == f.c && y.c == f.n &&
           y.h == places(x.h, f.h) && y.w == places(x.w, f.w);
  }

  int64_t workspace() const {
    return (engine & kGreedy) != 0 ? 1'100'000'000 : 4 * layouts[kY].size() + 1;
  }

  // Each direction makes one of the three arrays from the other two.
  void compute(std::array<std::vector<float>, 3>& arrays) const {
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

  void run(std::array<void*, 3> data, char* scratch) const {
    touch(scratch, workspace());
    std::memset(scratch, 0xff, std::min<size_t>(workspace(), 4 * layouts[kY].size() + 1));
    const int dropped = (engine & kDownConverts) != 0 ? 16 : (engine & kTensorCores) != 0 ? 13 : 0;
    std::array<std::vector<float>, 3> arrays;
    for (const Part i : {kX, kFilters, kY}) {
      arrays[i] = i == made ? std::vector<float>(layouts[i].size())
                            : read_tensor(layouts[i], data[i], dropped);
    }
    compute(arrays);
    if ((engine & kRacy) != 0) {
      for (float& value : arrays[made]) value *= 1 + 1e-3F * static_cast<float>(chance()() % 3);
    }
    write_tensor(layouts[made], data[made], arrays[made]);
  }
};

struct Descriptor {
  using Name = cudnnBackendAttributeName_t;
  using Values = std::vector<int64_t>;

  cudnnBackendDescriptorType_t kind;
  bool is_final = false;
  std::map<Name, Values> attributes{};
  Problem problem{};

  const Values& all(Name name) const {
    if (!attributes.contains(name)) fault(fmt::format("cuDNN lacks attribute {}", int{name}));
    return attributes.at(name);
  }
  int64_t one(Name name) const { return all(name).at(0); }
  const Descriptor& part(Name name) const { return *std::bit_cast<Descriptor*>(one(name)); }

  Layout layout() const {
    const Values& size = all(CUDNN_ATTR_TENSOR_DIMENSIONS);
    const Layout x{static_cast<cudnnDataType_t>(one(CUDNN_ATTR_TENSOR_DATA_TYPE)),
                   size.at(0),
                   size.at(1),
                   size.at(2),
                   size.at(3),
                   one(CUDNN_ATTR_TENSOR_UNIQUE_ID),
                   one(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)};
    if (all(CUDNN_ATTR_TENSOR_STRIDES) != Values{x.h * x.w * x.c, 1, x.w * x.c, x.c} ||
        (x.type != CUDNN_DATA_FLOAT && x.type != CUDNN_DATA_BFLOAT16)) {
      fault("only fp32 and bf16 tensors with channels last are emulated");
    }
    return x;
  }

  // `names` are of x, the filters, y, the window, alpha and beta.
  bool describe(Problem::Part made, std::array<Name, 6> names) {
    const Descriptor& window = part(names[3]);
    const int64_t pad = window.one(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    const int64_t stride = window.one(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    const std::map<Name, Values> plain{
        {CUDNN_ATTR_CONVOLUTION_COMP_TYPE, {CUDNN_DATA_FLOAT}},
        {CUDNN_ATTR_CONVOLUTION_CONV_MODE, {CUDNN_CROSS_CORRELATION}},
        {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {2}},
        {CUDNN_ATTR_CONVOLUTION_DILATIONS, {1, 1}},
        {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, {stride, stride}},
        {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, {pad, pad}},
        {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, {pad, pad}}};
    if (window.attributes != plain || one(names[4]) != std::bit_cast<int32_t>(1.0F) ||
        one(names[5]) != 0) {
      fault("this kind of convolution is not emulated");
    }
    problem = {{part(names[0]).layout(), part(names[1]).layout(), part(names[2]).layout()},
               {pad, stride},
               made};
    return problem.valid();
  }

  bool finalize() {
#define NAMES(direction, x, w, y)                                 \
  {                                                               \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##x,           \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##w,       \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_##y,       \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_CONV_DESC, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_ALPHA,     \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##direction##_BETA       \
  }
    switch (kind) {
      case CUDNN_BACKEND_TENSOR_DESCRIPTOR:
        return layout().size() > 0;
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
        return describe(Problem::kY, NAMES(FORWARD, X, W, Y));
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
        return describe(Problem::kX, NAMES(BWD_DATA, DX, W, DY));
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
        return describe(Problem::kFilters, NAMES(BWD_FILTER, X, DW, DY));
      case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR:
        problem = part(CUDNN_ATTR_OPERATIONGRAPH_OPS).problem;
        return one(CUDNN_ATTR_OPERATIONGRAPH_HANDLE) != 0;
      case CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR:
        problem = part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).problem;
        return true;
      case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
        if (capturing()) fault("cuDNN makes a plan within a capture");
        problem = part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).problem;
        return one(CUDNN_ATTR_EXECUTION_PLAN_HANDLE) != 0 && (problem.engine & kUnsupported) == 0;
      default:
        return true;
    }
  }

  // Makes one that the caller has created into an answer.
  void fill(void* blank, int engine) const {
    Descriptor& answer = *static_cast<Descriptor*>(blank);
    answer.problem = problem;
    answer.problem.engine = engine;
    answer.is_final = true;
  }
};

size_t size_of(cudnnBackendAttributeType_t type) {
  const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_HANDLE ||
                       type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  return is_wide ? 8 : 4;
}

Descriptor& descriptor(void* opaque) { return *static_cast<Descriptor*>(opaque); }

}  // namespace
}  // namespace ddp::emulator

using namespace ddp::emulator;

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

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int* value) {
  *value = std::array{CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}.at(type);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, void** made) {
  *made = new Descriptor{kind};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void* own) {
  delete &descriptor(own);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(void* own, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  if (descriptor(own).is_final) return CUDNN_STATUS_NOT_INITIALIZED;
  auto& kept = descriptor(own).attributes[name] = Descriptor::Values(count);
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(&kept[i], static_cast<const char*>(values) + i * size_of(type), size_of(type));
  }
  const bool is_early =
      type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !descriptor(own).part(name).is_final;
  return is_early ? CUDNN_STATUS_BAD_PARAM : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(void* own) {
  descriptor(own).is_final = descriptor(own).finalize();
  return descriptor(own).is_final ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t cudnnBackendGetAttribute(void* own, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t /*type*/, int64_t most,
                                       int64_t* count, void* values) {
  const Descriptor& asked = descriptor(own);
  if (!asked.is_final) return CUDNN_STATUS_NOT_INITIALIZED;
  const int engine = asked.problem.engine;
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    const std::vector<int> engines = ranking(asked.one(CUDNN_ATTR_ENGINEHEUR_MODE));
    *count = std::ssize(engines);
    for (int64_t i = 0; i < std::min(most, *count); ++i) {
      asked.fill(static_cast<void**>(values)[i], engines[i]);
    }
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    asked.fill(*static_cast<void**>(values), engine);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = 0;
    for (const auto& [trait, note] : {std::pair{kTensorCores, CUDNN_NUMERICAL_NOTE_TENSOR_CORE},
                                      {kRacy, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC},
                                      {kDownConverts, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}}) {
      if ((engine & trait) != 0)
        static_cast<cudnnBackendNumericalNote_t*>(values)[(*count)++] = note;
    }
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(values) = asked.problem.workspace();
  } else {
    fault("this attribute is not emulated");
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, void* plan, void* pack) {
  if (!descriptor(plan).is_final || !descriptor(pack).is_final) return CUDNN_STATUS_BAD_PARAM;
  if (handle->gpu != current_gpu()) return CUDNN_STATUS_EXECUTION_FAILED;
  const Problem& problem = descriptor(plan).problem;
  const auto& ids = descriptor(pack).all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto& pointers = descriptor(pack).all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  std::array<void*, 3> data{};
  for (size_t i = 0; i < data.size(); ++i) {
    data[i] = std::bit_cast<void*>(
        pointers.at(std::ranges::find(ids, problem.layouts[i].id) - ids.begin()));
  }
  auto* scratch = std::bit_cast<char*>(descriptor(pack).one(CUDNN_ATTR_VARIANT_PACK_WORKSPACE));
  trace(fmt::format("{}{}convolution", (problem.engine & kGreedy) != 0 ? "greedy " : "",
                    problem.layouts[0].type == CUDNN_DATA_BFLOAT16 ? "bf16 " : ""));
  const auto work = [=] {
    problem.run(data, scratch);
    return true;
  };
  return enqueue(handle->stream, "launch", work) == cudaSuccess ? CUDNN_STATUS_SUCCESS
                                                                : CUDNN_STATUS_EXECUTION_FAILED;
}
