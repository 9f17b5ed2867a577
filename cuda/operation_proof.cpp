#include "cuda/operation_proof.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "cuda/proof.h"

namespace ddp::cuda {
namespace {

constexpr int kProofSamples = 2;
constexpr int kProofTokens = 67;       // more than one of attention's tiles
constexpr int kProofRows = 64;         // of a table or a flat array
constexpr int kProofFloats = 1 << 18;  // of a sample, so that the host is quick

// The index of the operation that has left scratch memory for this one, or else its own.
size_t source_of_scratch(const Ops& ops, size_t index) {
  Op reader = ops[index];
  for (const Signature::Argument& input : reader.signature()) {
    if (!input.is_scratch || input.access != Signature::kRead) continue;
    for (size_t i = index; i-- > 0;) {
      Op earlier = ops[i];
      for (const Signature::Argument& result : earlier.signature()) {
        if (result.tensor->data == input.tensor->data) return i;
      }
    }
  }
  return index;
}

template <class Direction>
void shorten_samples(Op& op, int tokens) {
  if (const auto* attention = op.get_if<Direction>()) {
    Direction shorter = *attention;
    shorter.mask.longest = tokens;
    op = shorter;
  }
}

bool is_of_images(const Op& op) {
  return op
      .is_any_of<Conv, ConvBackward, BatchNorm, BatchNormBackward, MaxPool, MaxPoolBackward, Add>();
}

// The largest images of some operations. Any others there are what a stride of 2 makes of those.
class ImageExtents {
 public:
  explicit ImageExtents(Ops ops) {
    for (Op& op : ops) {
      if (!op.is_any_of<BatchNorm, Conv, ConvBackward>()) continue;
      const Tensor x = *op.signature().begin()->tensor;
      // Tiny ones stay, since the matrix that filters are spread into fits only them.
      if (x.area() > 16) largest_ = x;
    }
  }

  void shrink(Tensor& images) const {
    for (int side = 1; largest_ && side <= 2; ++side) {
      if (largest_.shape[side] > 4)
        images.shape[side] = images.shape[side] == largest_.shape[side] ? 4 : 2;
    }
  }

 private:
  Tensor largest_;
};

// The first values of a tensor. Only operands are centred on zero, so that few sums cancel.
float seeded_value(const Signature::Argument& argument, float uniform, int largest_integer) {
  const Tensor& tensor = *argument.tensor;
  if (tensor.type == Tensor::i32)
    return largest_integer - std::floor(uniform * largest_integer / 2);
  if (tensor.type == Tensor::u8) return std::round(uniform);
  if (tensor.rows() * tensor.cols() == 1) return 1.0F / 16;
  const float value = argument.access == Signature::kUpdate ? uniform
                      : argument.is_operand                 ? 2 * uniform - 1
                                                            : 2 * uniform - 0.5F;
  return from_bf16(to_bf16(value));
}

// All go by a tensor's `data` in the list.
using SeededTensors = std::map<const void*, std::vector<float>>;

SeededTensors seeded_tensors(Ops ops, int largest_integer) {
  SeededTensors tensors;
  for (Op& op : ops) {
    for (const Signature::Argument& argument : op.signature()) {
      const Tensor& tensor = *argument.tensor;
      const auto [entry, is_new] = tensors.try_emplace(tensor.data);
      if (!is_new || argument.is_scratch) continue;
      entry->second.resize(tensor.size());
      const Random random(/*seed=*/0, Purpose::synthetic, tensors.size());
      for (int i = 0; argument.access != Signature::kWrite && i < tensor.size(); ++i) {
        if (i % tensor.stride < tensor.cols())
          entry->second[i] = seeded_value(argument, random.uniform(i), largest_integer);
      }
    }
  }
  // The second packed sample starts where a first of full length would end.
  const auto* attention = ops.front().get_if<Attention>();
  if (attention != nullptr && attention->mask.offsets)
    tensors[attention->mask.offsets.data] = {0, static_cast<float>(attention->mask.longest)};
  return tensors;
}

// Runs the operations on those tensors, in one backend's memory.
class SeededRun {
 public:
  SeededRun(Backend& backend, Ops ops, const SeededTensors& start)
      : backend_(backend), state_(backend.make<StepState>()), scores_(backend.make<Sums>()) {
    const StepState state{.step = 3, .lr = Proof::kRate};
    backend.upload(state_.get(), &state, sizeof state);
    const MicroBatch batch{.state = state_.get(), .size = kProofSamples, .scores = scores_.get()};
    for (Op& op : ops) {
      Signature signature = op.signature();
      signature.bind(batch);
      for (const Signature::Argument& argument : signature)
        *argument.tensor = own(*argument.tensor, start.at(argument.tensor->data));
      backend.run(op);
    }
  }

  std::vector<float> values_of(const Tensor& recorded) const {
    Tensor tensor = in_own_type(recorded);
    std::vector<char> bytes(tensor.bytes());
    backend_.download(bytes.data(), memory_.at(recorded.data).get(), bytes.size());
    tensor.data = bytes.data();
    std::vector<float> values(tensor.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = tensor.at(0, static_cast<int>(i));
    return values;
  }

  // Of an evaluation.
  float loss() const { return static_cast<float>(backend_.read(scores_.get()).first); }

 private:
  Tensor in_own_type(const Tensor& tensor) const {
    const bool widens = tensor.type == Tensor::bf16 && backend_.device() == "cpu";
    return widens ? tensor.with_type(Tensor::f32) : tensor;
  }

  Tensor own(const Tensor& recorded, const std::vector<float>& values) {
    Tensor tensor = in_own_type(recorded);
    std::shared_ptr<void>& memory = memory_[recorded.data];
    if (!memory) {
      memory = backend_.allocate(tensor.bytes());
      std::vector<char> bytes(values.size() * tensor.element_bytes());
      tensor.data = bytes.data();
      for (size_t i = 0; i < values.size(); ++i) {
        if (tensor.type == Tensor::i32) tensor.as<int32_t>()[i] = static_cast<int32_t>(values[i]);
        if (tensor.type == Tensor::u8) tensor.as<uint8_t>()[i] = static_cast<uint8_t>(values[i]);
        if (tensor.type <= Tensor::bf16) tensor.set(0, static_cast<int>(i), values[i]);
      }
      if (!bytes.empty()) backend_.upload(memory.get(), bytes.data(), bytes.size());
    }
    tensor.data = memory.get();
    return tensor;
  }

  Backend& backend_;
  std::shared_ptr<StepState> state_;
  std::shared_ptr<Sums> scores_;
  std::map<const void*, std::shared_ptr<void>> memory_;
};

}  // namespace

OperationProof::OperationProof(const Ops& ops, size_t index) {
  if (const size_t source = source_of_scratch(ops, index); source != index)
    list_.ops.push_back(ops[source]);
  Op& subject = list_.ops.emplace_back(ops[index]);

  int tokens = kProofTokens;
  for (const Signature::Argument& argument : subject.signature()) {
    const Tensor& tensor = *argument.tensor;
    const int packed = Storage::of(tensor).packed.most;
    if (tensor.rank == 3 && !argument.is_scratch)
      tokens = std::min({tokens, packed != 0 ? packed : tensor.area(),
                         std::max(kProofFloats / tensor.cols(), 1)});
  }
  shrink(tokens);

  largest_integer_ = tokens;
  if (const auto* recorded = subject.get_if<Loss>()) {
    Loss loss = *recorded;
    loss.score = 0;
    subject = loss;
    largest_integer_ = loss.logits.cols() - 1;
  }
  if (const auto* table = subject.get_if<EmbeddingBackward>())
    largest_integer_ = table->dtable.count() - 1;
}

OperationProof::OperationProof(Ops plain, const FusionPass& pass) {
  list_.ops = std::move(plain);
  shrink(kProofTokens);
  plain_ = list_.ops;
  pass(list_);
}

// It also gives the tensors storage in this list.
void OperationProof::shrink(int tokens) {
  const ImageExtents images(list_.ops);
  std::map<const void*, void*> renamed;
  for (Op& op : list_.ops) {
    shorten_samples<Attention>(op, tokens);
    shorten_samples<AttentionBackward>(op, tokens);
    const bool has_table = op.is_any_of<EmbeddingBackward, SumSquares, Update>();
    for (const Signature::Argument& argument : op.signature()) {
      Tensor& tensor = *argument.tensor;
      const Storage& storage = Storage::of(tensor);
      if (storage.per_sample) {
        tensor.shape[0] = kProofSamples * (storage.packed.most != 0 ? tokens : 1);
      } else if (has_table) {
        tensor.shape[0] = std::min(tensor.count(), kProofRows);
      }
      if (storage.per_sample && storage.packed.most == 0 && !argument.is_scratch) {
        if (tensor.rank == 3) tensor.shape[2] = tokens;
        if (tensor.rank == 4) images.shrink(tensor);
      }
      if (argument.gradient != nullptr) argument.gradient->accumulate = false;
      void*& name = renamed[tensor.data];
      if (name == nullptr) name = list_.make(tensor, {.per_sample = storage.per_sample}).data;
      tensor.data = name;
    }
  }
}

OperationProof OperationProof::of_products(Precision precision) {
  constexpr int kIn = 128;
  constexpr int kOut = 64;
  const Tensor::Type type = precision == Precision::bf16 ? Tensor::bf16 : Tensor::f32;
  OperationProof proof;
  const auto make = [&](std::initializer_list<int> extents, Tensor::Type own) {
    return proof.list_.make({nullptr, extents, own}, {});
  };
  const Linear forward{.x = make({kProofTokens, kIn}, type),
                       .weight = make({kOut, kIn}, type),
                       .bias = make({kOut}, type),
                       .y = make({kProofTokens, kOut}, type)};
  proof.list_.ops = {forward, LinearBackward{.x = forward.x,
                                             .weight = forward.weight,
                                             .bias = {},
                                             .dy = make({kProofTokens, kOut}, type),
                                             .dweight = {make({kOut, kIn}, Tensor::f32)},
                                             .dbias = {},
                                             .dx = make({kProofTokens, kIn}, type)}};
  return proof;
}

std::string OperationProof::subject_of(Ops ops) {
  std::string subject;
  for (Op& op : ops) {
    subject += name_of(op);
    // Wider images take the same kernels in the same way, and would take the host long.
    const int widest = op.is_any_of<Conv, ConvBackward>() ? 16 : 128;
    for (const Signature::Argument& argument : op.signature()) {
      const Tensor& tensor = *argument.tensor;
      const int cols = is_of_images(op) ? std::min(tensor.cols(), widest) : tensor.cols();
      if (tensor.type <= Tensor::bf16)
        subject += fmt::format(" {}x{}", tensor.element_bytes(), cols);
      if (argument.is_scratch && !is_of_images(op))
        subject += fmt::format("x{}", tensor.area());  // the heads
    }
  }
  return subject;
}

std::string OperationProof::fault_on(Backend& gpu, Backend& host) const {
  Ops ops = list_.ops;
  Ops all = plain_;
  all.insert(all.end(), ops.begin(), ops.end());
  const SeededTensors start = seeded_tensors(all, largest_integer_);
  const SeededRun on_gpu(gpu, ops, start);
  const SeededRun on_host(host, plain_.empty() ? ops : plain_, start);

  constexpr float kNoLoss = 0;
  bool is_right = agree({on_gpu.loss()}, {on_host.loss()}, &kNoLoss);
  for (Op& op : ops) {
    Signature signature = op.signature();
    for (const Signature::Argument& argument : signature) {
      const Tensor& tensor = *argument.tensor;
      if (argument.access == Signature::kRead || argument.is_scratch) continue;
      // A norm adds two gradients in their own type.
      const bool is_rounded = tensor.type == Tensor::bf16 || signature.multiply_adds > 0 ||
                              (!plain_.empty() && signature.begin()->tensor->type == Tensor::bf16);
      is_right &= agree(on_gpu.values_of(tensor), on_host.values_of(tensor),
                        start.at(tensor.data).data(), is_rounded ? 2e-2 : kFp32Tolerance);
    }
  }
  return is_right ? "" : kWrongResults;
}

}  // namespace ddp::cuda
