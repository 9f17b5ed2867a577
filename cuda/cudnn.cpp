// Runs convolutions by cuDNN: a plan for each shape and direction, and one workspace for all.
#include <map>
#include <optional>
#include <set>

#include "cuda/convolver.h"
#include "cuda/cudnn_engines.h"
#include "cuda/kernels.h"
#include "cuda/libraries.h"
#include "engine/core/error.h"

namespace ddp::cuda {
namespace {

size_t aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

// A weight's gradient that is to be added to another passes through the start of the workspace, and
// the engine gets the rest. In bf16 it is a cast's gradient, which the tape adds.
size_t copy_bytes(const Convolution& convolution) {
  const bool may_accumulate = convolution.output == kFilters && !convolution.is_bf16();
  return may_accumulate ? aligned(convolution.size(kFilters) * sizeof(float)) : 0;
}

struct Plan {
  Descriptor descriptor;
  size_t workspace_bytes;  // with the copy
};

class Cudnn final : public Convolver {
 public:
  Cudnn(const Stream& stream, Precision precision, bool is_reproducible)
      : stream_(stream), precision_(precision), is_reproducible_(is_reproducible) {
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle), "starting");
    handle_.reset(handle);
    check(cudnnSetStream(handle, stream.get()), "taking its stream");
  }

  void convolve(const Conv& op) override {
    run({kY, op.window, op.x, op.y, precision_, op.weight.width() == 1}, op.weight);
  }

  void convolve(const ConvBackward& op) override {
    if (op.dweight)
      run({kFilters, op.window, op.x, op.dy, precision_, op.weight.width() == 1}, op.dweight,
          op.dweight.accumulate);
    if (op.dx) run({kX, op.window, op.dx, op.dy, precision_, op.weight.width() == 1}, op.weight);
  }

 private:
  void run(const Convolution& convolution, Tensor filters, bool accumulate = false) {
    const Plan& plan = plan_for(convolution);
    if (stream_.is_capturing()) in_graphs_.insert(workspace_);
    Tensor written = filters;
    if (accumulate) written.data = workspace_.get();
    const std::array pointers{convolution.x.data, written.data, convolution.y.data};
    char* engine_workspace = static_cast<char*>(workspace_.get()) + copy_bytes(convolution);

    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, {kX, kFilters, kY})
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers.size(),
             pointers.data())
        .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, engine_workspace)
        .finalize();
    check(cudnnBackendExecute(handle_.get(), plan.descriptor.get(), pack.get()), "convolving");
    if (accumulate) add(stream_.get(), written, filters);
  }

  // A step runs eagerly before it is captured, so no plan is made within a capture.
  const Plan& plan_for(const Convolution& convolution) {
    const auto& [output, window, x, y, precision, is_one_column] = convolution;
    const std::array key{int{output}, x.count(),   x.height(),        x.width(),
                         x.cols(),    y.cols(),    window.size,       window.stride,
                         window.pad,  int{x.type}, int{is_one_column}};
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;

    const Plan& plan = plans_.emplace(key, make_plan(convolution)).first->second;
    if (!workspace_ || plan.workspace_bytes > workspace_bytes_) {
      workspace_.reset();
      workspace_ = reserve(plan.workspace_bytes, advice::kSmallerBatch);
      workspace_bytes_ = plan.workspace_bytes;
    }
    return plan;
  }

  // The model and the data have their memory by now. Of the rest, a quarter is left for graphs and
  // for what the libraries load later. Free memory differs between ranks, and with it the engine
  // and the results, so a reproducible run has a fixed limit.
  size_t workspace_limit() const {
    if (is_reproducible_) return total_memory() / 8;
    const size_t to_be_freed = in_graphs_.count(workspace_) == 0 ? workspace_bytes_ : 0;
    return std::max(workspace_bytes_, (free_memory() + to_be_freed) / 4 * 3);
  }

  Plan make_plan(const Convolution& convolution) const {
    const size_t limit = workspace_limit();
    std::optional<Plan> plan;
    cudnnStatus_t status = CUDNN_STATUS_NOT_SUPPORTED;
    const auto fits = [&](const Engine& engine) {
      Descriptor trial(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
      trial.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_.get())
          .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine.config);
      // The ranking may hold engines that then turn the shape down.
      status = cudnnBackendFinalize(trial.get());
      if (status != CUDNN_STATUS_SUCCESS) return false;
      int64_t bytes = 0;
      trial.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
      plan = Plan{trial, copy_bytes(convolution) + bytes};
      return plan->workspace_bytes <= limit;
    };
    if (find_engine(convolution, handle_.get(), /*gpu_properties=*/nullptr, fits)) return *plan;
    if (!plan) check(status, "making a plan");
    throw failure(
        "cuDNN has no deterministic engine for a convolution that fits the {:.1f} MB of GPU memory "
        "that are left.",
        limit / 1e6)
        .with(advice::kSmallerBatch);
  }

  const Stream& stream_;
  Precision precision_;
  bool is_reproducible_;
  Owned<cudnnHandle_t, cudnnDestroy> handle_;
  std::map<std::array<int, 11>, Plan> plans_;
  std::shared_ptr<void> workspace_;  // as large as any plan needs
  size_t workspace_bytes_ = 0;
  std::set<std::shared_ptr<void>> in_graphs_;  // workspaces whose addresses a graph has kept
};

}  // namespace

std::unique_ptr<Convolver> make_convolver(const Stream& stream, Precision precision,
                                          bool is_reproducible) {
  return std::make_unique<Cudnn>(stream, precision, is_reproducible);
}

std::string require_cudnn() {
  std::array<int, 3> version{};
  for (const auto part : {MAJOR_VERSION, MINOR_VERSION, PATCH_LEVEL}) {
    check(cudnnGetProperty(part, &version[part]), "loading");
  }
  return fmt::format("cuDNN {} from {}", fmt::join(version, "."), loaded_file(Library::cudnn));
}

}  // namespace ddp::cuda
