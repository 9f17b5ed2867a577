// The real cuDNN ranks its engines for our models' convolutions, on GPUs that are described to it.
#include <gmock/gmock.h>
#ifdef DDP_CUDNN_DIR
#include "cuda/cudnn_engines.h"
#endif

#include <nlohmann/json.hpp>
#include <set>

#include "app/settings/table.h"
#include "app/tasks/classification.h"
#include "engine/core/error.h"

namespace ddp {
namespace {

#if CUDNN_VERSION >= 90800

struct Gpu {
  std::string name;
  int capability;
  int multiprocessors;
  int shared_memory;
  int l2_cache;
  int kilohertz;
  int memory_kilohertz;
};

// cuDNN wants every one of these keys.
cuda::Descriptor describe(const Gpu& gpu) {
  const nlohmann::json keys{{"deviceName", gpu.name},
                            {"deviceVer", gpu.capability},
                            {"driverVer", CUDART_VERSION},
                            {"cudaDeviceId", 0},
                            {"pciDeviceId", 0},
                            {"isTccDriver", 0},
                            {"supportCoopLaunch", 1},
                            {"multiProcessorCount", gpu.multiprocessors},
                            {"warpSize", 32},
                            {"maxGridSize", {INT_MAX, 65535, 65535}},
                            {"maxBlockSize", {1024, 1024, 64}},
                            {"regsPerBlock", 65536},
                            {"maxRegistersPerSM", 65536},
                            {"maxCtasPerSM", 32},
                            {"maxThreadsPerBlock", 1024},
                            {"maxThreadsPerSM", 2048},
                            {"maxSharedMemoryPerBlock", 49152},
                            {"maxSharedMemoryPerBlockOptin", gpu.shared_memory},
                            {"reservedSharedMemoryPerBlock", 1024},
                            {"totalGlobalMem", 85'000'000'000},
                            {"l2CacheSize", gpu.l2_cache},
                            {"smClockRateKHz", gpu.kilohertz},
                            {"memClockRateKHz", gpu.memory_kilohertz}};
  const std::string text = keys.dump();
  return cuda::Descriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
      .set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, text.size(), text.data())
      .finalize();
}

std::map<std::string, cuda::Convolution> convolutions_of_all_models() {
  std::map<std::string, cuda::Convolution> found;
  for (const std::string& name : model_names()) {
    if (reads_text({.model = name})) continue;
    for (const Ints& input : {Ints{1, 28, 28}, {3, 32, 32}, {3, 224, 224}}) {
      if (name.find("vit") != std::string::npos || name.starts_with("deit")) continue;
      if (name == "resnet50" && input[1] < 224) continue;  // which would double the time
      for (const bool small_stem : {false, input[1] <= 32}) {
        ModelArrays arrays;
        Tape tape(arrays, /*micro_batch_size=*/1, /*training=*/false);
        Classification({.input = input, .model = name, .small_stem = small_stem, .classes = 10}, {})
            .forward(tape);
        const OpList list = tape.finish();
        for (const Op& op : list.ops) {
          const Conv* conv = op.get_if<Conv>();
          if (conv == nullptr) continue;
          const auto [size, stride, pad] = conv->window;
          found[fmt::format("{} to {} channels, {}x{} by {} with padding {}", conv->x.shape,
                            conv->y.cols(), size, size, stride, pad)] = {
              cuda::kY, conv->window, conv->x, conv->y, Precision::fp32};
        }
      }
    }
  }
  return found;
}

void expect_engine(const cuda::Convolution& convolution, const cuda::Descriptor& gpu) {
  const auto take = [&](const cuda::Engine& engine) {
    int64_t workspace = 0;
    engine.config.read(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace);
    if (workspace > 20'000'000'000) return false;  // a quarter of the GPU
    EXPECT_FALSE(engine.is(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC));
    EXPECT_EQ(engine.is(CUDNN_NUMERICAL_NOTE_TENSOR_CORE),
              convolution.precision != Precision::fp32);
    return true;
  };
  EXPECT_TRUE(find_engine(convolution, /*handle=*/nullptr, &gpu, take));
}

void expect_engines(const Gpu& gpu) {
  const cuda::Descriptor described = describe(gpu);
  const auto convolutions = convolutions_of_all_models();
  ASSERT_GT(convolutions.size(), 50);
  for (auto [name, convolution] : convolutions) {
    for (const int batch : {1, 7, 64, 266, 1000, 2674, 4096}) {
      convolution.x.shape[0] = convolution.y.shape[0] = batch;
      // The backend refuses such a batch.
      if (std::max(convolution.size(cuda::kX), convolution.size(cuda::kY)) > INT_MAX) continue;
      for (const cuda::ConvolutionTensor made : {cuda::kX, cuda::kFilters, cuda::kY}) {
        for (const Precision precision : {Precision::fp32, Precision::tf32, Precision::bf16}) {
          SCOPED_TRACE(fmt::format("{}, batch {}, operand {}, precision {}", name, batch,
                                   static_cast<int>(made), static_cast<int>(precision)));
          convolution.output = made;
          convolution.precision = precision;
          const bool is_narrow = precision == Precision::bf16 && convolution.x.cols() % 8 == 0;
          convolution.x.type = convolution.y.type = is_narrow ? Tensor::bf16 : Tensor::f32;
          expect_engine(convolution, described);
        }
      }
    }
  }
}

TEST(CudnnEngines, AreDeterministicAndOnTensorCoresWhereAskedOnAnA100) {
  expect_engines({"NVIDIA A100-SXM4-80GB", 800, 108, 166912, 41943040, 1410000, 1593000});
}

TEST(CudnnEngines, AreDeterministicAndOnTensorCoresWhereAskedOnAnH100) {
  expect_engines({"NVIDIA H100 80GB HBM3", 900, 132, 232448, 52428800, 1980000, 2619000});
}

#else

TEST(CudnnEngines, NeedCudnn9Point8ToBeRankedWithoutAGpu) { GTEST_SKIP(); }

#endif

}  // namespace
}  // namespace ddp
