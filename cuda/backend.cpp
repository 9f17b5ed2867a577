// The backend's memory and graphs.
#ifdef DDP_NVTX
#include <nvtx3/nvToolsExt.h>
#endif

#include <algorithm>
#include <climits>
#include <list>
#include <utility>

#include "cuda/attention.h"
#include "cuda/autocast.h"
#include "cuda/dense.h"
#include "cuda/head.h"
#include "cuda/nccl_communicator.h"
#include "cuda/norm_fusion.h"
#include "cuda/operation_proof.h"
#include "cuda/operations.h"
#include "cuda/proof_queue.h"
#include "engine/core/error.h"
#include "engine/ops/fusion.h"

namespace ddp::cuda {
namespace {

// A small model's step takes little longer than launching a graph does, so one graph holds this
// many. It is the same on all ranks, which must launch the graphs of the same captures.
constexpr int kStepsInAGraph = 16;

constexpr const char* kDenseStep = "DenseStep";
constexpr const char* kDenseEvaluation = "DenseEvaluation";

// Batched attention keeps so many scores at most, and twice as many in backward.
constexpr double kMostBatchedScores = 1 << 27;

bool has_backward(Ops& ops) {
  return std::any_of(ops.begin(), ops.end(), [](Op& op) {
    Signature signature = op.signature();
    return std::any_of(signature.begin(), signature.end(),
                       [](const auto& argument) { return argument.gradient != nullptr; });
  });
}

struct Recording {
  std::function<void()> step;
  Graph one{};
  Graph many{};
};

// Only from pinned memory does a copy leave the host free, and only on a stream of its own does it
// run beside the kernels.
class PinnedFeed final : public Feed {
 public:
  explicit PinnedFeed(size_t bytes) {
    device = std::static_pointer_cast<uint8_t>(reserve(bytes, advice::kSmallerFeed));
    host = std::static_pointer_cast<uint8_t>(reserve_pinned(bytes));
  }
  ~PinnedFeed() override { cudaStreamSynchronize(copies_.get()); }

  void send(size_t first, size_t bytes) override {
    check(cudaMemcpyAsync(device.get() + first, host.get() + first, bytes, cudaMemcpyHostToDevice,
                          copies_.get()),
          "copying a batch");
  }
  void finish() override { check(cudaStreamSynchronize(copies_.get()), "copying a batch"); }

 private:
  Stream copies_;
};

class CudaBackend final : public GpuBackend {
 public:
  CudaBackend(int ordinal, const cudaDeviceProp& gpu, Precision precision, bool fuse,
              bool is_reproducible)
      : ordinal_(ordinal),
        gpu_(gpu),
        precision_(precision),
        fuse_(fuse),
        size_{gpu.multiProcessorCount, gpu.sharedMemPerBlockOptin, is_reproducible},
        operations_(stream_, precision, size_, *this),
        dense_(*this, gpu.multiProcessorCount) {
    // These compute in fp32, with an order of sums that depends on the GPU's size.
    for (const char* kernel : {kDenseStep, kDenseEvaluation}) {
      if (!fuse || precision != Precision::fp32 || is_reproducible) operations_.avoid(kernel);
    }
    for (const char* kernel : {kChainKernel, FusedAttention::kKernel, kMatmulKernel,
                               kCrossEntropyKernel, kEmbeddingKernel, kUpdateKernel, kNormKernel,
                               kDirectConvKernel, Reshaping::kKernel, kSecondStream}) {
      if (!fuse) operations_.avoid(kernel);
    }
  }

  std::string device() const override { return "cuda"; }
  std::string details() const override { return fmt::format("GPU {}, {}", ordinal_, gpu_.name); }

  bool has_tensor_cores() const override { return !is_too_old_; }

  // Products are fastest where an operand's rows start at multiples of 128 bytes.
  int row_stride(int cols) const override {
    const int multiple = precision_ == Precision::bf16 ? 64 : 32;
    return (cols + multiple - 1) / multiple * multiple;
  }

  int row_multiple() const override { return 512; }

  // So much keeps the largest GPU busy. A batch's size may decide the order of its sums.
  size_t evaluation_bytes() const override {
    return fuse_ && !size_.is_reproducible ? std::min(size_t{256} << 20, total_memory() / 64) : 0;
  }

  bool has_chains() const override { return operations_.uses(kChainKernel); }

  AttentionForm attention_form(const Tensor& y, int heads) const override {
    if (precision_ == Precision::bf16 && operations_.uses(FusedAttention::kKernel) &&
        can_fuse_attention(y, heads, size_))
      return AttentionForm::fused;
    const double scores = static_cast<double>(y.rows()) * heads * y.area();
    return fuse_ && scores <= kMostBatchedScores ? AttentionForm::batched
                                                 : AttentionForm::head_by_head;
  }

  Communicator& connect(Peers& peers) override {
    nccl_ = make_nccl_communicator(peers, stream_, make<float>());
    return *nccl_;
  }

  // NCCL waits for the end of every graph that has an all-reduce in it.
  void disconnect() override {
    recordings_.clear();
    std::exchange(nccl_, nullptr)->shut_down();
  }

  // From 2^31 elements on, cuDNN runs out of fast engines, and an index needs 64 bits.
  std::shared_ptr<void> allocate(size_t bytes) override {
    const size_t elements = bytes / (precision_ == Precision::bf16 ? 2 : 4);  // at most
    if (elements > INT_MAX) {
      throw bad_input(
          "a tensor would have {}{} elements, and on a GPU it must have fewer than 2^31.",
          precision_ == Precision::bf16 ? "room for " : "", elements)
          .with(advice::kSmallerBatch);
    }
    auto memory = reserve(bytes, advice::kSmallerBatch);
    stream_.zero(memory.get(), bytes);
    return memory;
  }

  std::shared_ptr<const void> place(std::shared_ptr<const void> host, size_t bytes) override {
    auto memory = reserve(bytes, advice::kSmallerDataSet);
    upload(memory.get(), host.get(), bytes);
    return memory;
  }

  std::unique_ptr<Feed> make_feed(size_t bytes) override {
    return std::make_unique<PinnedFeed>(bytes);
  }

  void upload(void* to, const void* host, size_t bytes) override {
    copy(to, host, bytes, cudaMemcpyHostToDevice);
  }

  void download(void* host, const void* from, size_t bytes) override {
    copy(host, from, bytes, cudaMemcpyDeviceToHost);
  }

  std::shared_ptr<void> allocate_on_host(size_t bytes) override { return reserve_pinned(bytes); }

  bool broadcast(int source, void* memory, size_t bytes) override {
    if (nccl_) nccl_->broadcast(source, memory, bytes);
    return nccl_ != nullptr;
  }

  // Half of the free memory is left for the graphs and workspaces that are yet to be made.
  std::unique_ptr<Backend> make_second_queue(size_t bytes) override {
    if (!fuse_ || bytes > free_memory() / 2) return nullptr;
    return std::make_unique<CudaBackend>(ordinal_, gpu_, precision_, fuse_, size_.is_reproducible);
  }

  void attach_thread() override { check(cudaSetDevice(ordinal_), "choosing the GPU"); }

  std::function<void(int64_t)> record(std::function<void()> step) override {
    if (!fuse_) return Backend::record(std::move(step));
    Recording& recording = recordings_.emplace_back(Recording{std::move(step)});
    return [this, &recording](int64_t steps) { replay_steps(recording, steps); };
  }

  Stamp stamp(Timeline& timeline) override { return stream_.stamp(timeline); }
#ifdef DDP_NVTX
  void open_range(const char* name) override { nvtxRangePushA(name); }
  void close_range() override { nvtxRangePop(); }
#endif

  Form form_of(const Op& op) const override { return operations_.form_of(op); }
  void run(const Op& op) override {
    if (noted_ != nullptr) return noted_->push_back(op);
    operations_.run(op);
  }

  void rewrite(OpList& list) override {
    const GpuSize size = size_;
    fuse_and_prove(list, kDirectConvKernel,
                   [size](OpList& own) { return fuse_direct_convolutions(own, size); });
    if (operations_.uses(Reshaping::kKernel)) reshape_convolutions(list, precision_);
    if (precision_ == Precision::bf16) autocast(list);
    if (fuse_) {
      fuse_layers(list);
      fuse_and_prove(list, kNormKernel, fuse_norms);
      fuse_dense_evaluation(list);
      fuse_heads(list);
    }
    // A list that trains may yet become one dense kernel, so most of its proofs wait for its step.
    // By then it would be too late to record it without a kernel.
    const bool trains = has_backward(list.ops);
    for (size_t i = 0; i < list.ops.size(); ++i) {
      if (!trains || list.ops[i].signature().kernel != nullptr) plan_proof(list.ops, i);
    }
    if (operations_.uses(kSecondStream)) overlap_weight_gradients(list);
    operations_.prepare(list.ops);
    unfold_while_gathering(list);
  }

  void rewrite_step(OpList& step) override {
    proofs_.drop(kDenseStep);
    const bool may_be_dense = operations_.uses(kDenseStep);
    if (const std::optional<Proof> proof = may_be_dense ? dense_.fuse_step(step) : std::nullopt) {
      proofs_.add(kDenseStep, kDenseStep, *proof);
      has_dense_steps_ = true;
      return;
    }
    if (fuse_) fuse_sgd(step);
  }

  void prepare_step(const OpList& step) override {
    if (step.ops.front().is_any_of<DenseStep>()) return;
    operations_.blas().start();  // so that a fault in it belongs to start-up, and not to a step
    for (size_t i = 0; i < step.ops.size(); ++i) {
      if (Op op = step.ops[i]; op.signature().kernel == nullptr) plan_proof(step.ops, i);
    }
  }

  std::optional<KernelFault> prove_kernels(Backend& host) override {
    return proofs_.run(*this, host, is_too_old_);
  }

  void avoid_kernel(const std::string& kernel) override {
    operations_.avoid(kernel);
    proofs_.drop_all();  // the lists are made again
  }

 private:
  void fuse_dense_evaluation(OpList& list) {
    if (!operations_.uses(kDenseEvaluation)) return;
    if (const std::optional<Proof> proof = dense_.fuse_evaluation(list))
      proofs_.add(kDenseEvaluation, kDenseEvaluation, *proof);
  }

  void fuse_and_prove(OpList& list, const char* kernel, const FusionPass& pass) {
    if (!operations_.uses(kernel)) return;
    for (const Ops& plain : pass(list)) {
      const std::string subject = OperationProof::subject_of(plain);
      if (proofs_.is_new(subject)) proofs_.add(subject, kernel, OperationProof(plain, pass));
    }
  }

  // One for each kernel, and for each set of stages, types and widths that it gets.
  void plan_proof(const Ops& ops, size_t index) {
    const char* kernel = operations_.kernel_of(ops[index]);
    if (kernel == nullptr) return;
    const bool is_matmul = kernel == std::string_view(kMatmulKernel);
    const std::string subject = is_matmul ? kernel : OperationProof::subject_of({ops[index]});
    if (!proofs_.is_new(subject)) return;
    proofs_.add(subject, kernel,
                is_matmul ? OperationProof::of_products(precision_) : OperationProof(ops, index));
  }

  // What `step` would queue.
  Ops operations_of(const std::function<void()>& step) {
    Ops ops;
    noted_ = &ops;
    step();
    noted_ = nullptr;
    return ops;
  }

  void replay_steps(Recording& recording, int64_t steps) {
    if (steps == 0) return;
    const Ops ops = has_dense_steps_ ? operations_of(recording.step) : Ops();
    const DenseStep* dense = ops.empty() ? nullptr : ops.front().get_if<DenseStep>();
    if (dense == nullptr) return replay_graphs(recording, recording.step, steps);
    if (!dense->leaves_gradients) {
      DenseStep burst = *dense;
      burst.steps = steps;
      return run(burst);
    }
    // Each launch applies the gradients of the one before, so only the last step needs its update.
    const auto step_without_update = [&] {
      for (size_t i = 0; i + 1 < ops.size(); ++i) run(ops[i]);
    };
    replay_graphs(recording, step_without_update, steps);
    run(ops.back());
  }

  void replay_graphs(Recording& recording, const std::function<void()>& step, int64_t steps) {
    // Libraries load their kernels and open their connections at first use, which a capture may not
    // allow. So the first step runs eagerly. It is a real one, and leaves nothing to undo.
    if (!recording.one) {
      operations_.blas().times_plans = !size_.is_reproducible;
      step();
      operations_.blas().times_plans = false;
      recording.one = stream_.capture(step);
      --steps;
    }
    if (steps >= kStepsInAGraph && !recording.many) {
      recording.many = stream_.capture([&] {
        for (int i = 0; i < kStepsInAGraph; ++i) step();
      });
    }
    for (; steps >= kStepsInAGraph; steps -= kStepsInAGraph) stream_.replay(recording.many);
    for (; steps > 0; --steps) stream_.replay(recording.one);
  }

  // A copy of ordinary host memory blocks until the stream gets to it, and nothing ends that wait.
  // It may also hold up another thread's copies. So the stream is drained first.
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) {
    if (nccl_) nccl_->drain();
    if (!stream_.idle()) check(cudaStreamSynchronize(stream_.get()), "running queued work");
    check(cudaMemcpyAsync(to, from, bytes, direction, stream_.get()), "copying");
    check(cudaStreamSynchronize(stream_.get()), "running queued work");
  }

  int ordinal_;
  cudaDeviceProp gpu_;
  Precision precision_;
  bool fuse_;
  bool is_too_old_ = gpu_.major < 8;  // for the kernels that prove themselves
  GpuSize size_;
  Stream stream_;
  Operations operations_;
  DenseFusion dense_;
  bool has_dense_steps_ = false;
  ProofQueue proofs_;
  Ops* noted_ = nullptr;  // gets the operations in place of the GPU
  std::unique_ptr<NcclCommunicator> nccl_;
  std::list<Recording> recordings_;
};

}  // namespace
}  // namespace ddp::cuda

namespace ddp {

std::unique_ptr<GpuBackend> make_gpu_backend(int ordinal, Precision precision, bool fuse,
                                             bool is_reproducible) {
  // First, since streams and handles belong to the GPU that is current when they are made.
  cuda::check(cudaSetDevice(ordinal), "choosing the GPU");
  const cudaDeviceProp gpu = cuda::properties_of(ordinal);
  if (precision != Precision::fp32 && gpu.major < 8) {
    throw bad_input("tf32 and bf16 need compute capability 8.0, and the {} has {}.{}.", gpu.name,
                    gpu.major, gpu.minor)
        .with(advice::kUseFp32);
  }
  return std::make_unique<cuda::CudaBackend>(ordinal, gpu, precision, fuse, is_reproducible);
}

}  // namespace ddp
