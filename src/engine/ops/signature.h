#pragma once

#include <array>
#include <string>
#include <typeinfo>

#include "engine/ops/batch.h"

namespace ddp {

// Without namespaces and spaces.
std::string name_of_type(const std::type_info& type);

template <class Type>
const char* type_name() {
  static const std::string name = name_of_type(typeid(Type));
  return name.c_str();
}

// What an operation reads and writes. From it the tape finds which tensors need gradients, fusion
// finds producers and consumers, and a replay gives each tensor its memory. It points into the
// operation, and allocates nothing.
class Signature {
 public:
  enum Access : uint8_t { kRead, kWrite, kUpdate };  // an update reads, and writes in place

  struct Argument {
    Tensor* tensor;
    Gradient* gradient;  // the same, if it is a parameter's gradient
    Access access;
    bool is_operand;
    bool is_scratch;
    Tensor* copy;  // of a result: where the operation can write it once more, in the other type
  };

  // Under mixed precision: what becomes of the activations that are no operands.
  enum Types : uint8_t {
    kFp32,       // they are all fp32
    kAnyType,    // they may be bf16, and a result is if all inputs are
    kAnyToFp32,  // they may be bf16, but a result starts as fp32
  };

  Signature() = default;

  // A signature that is made with this tag lists nothing. It only tells the compiler's optimiser
  // that none of the tensors is of bf16.
  struct AssumeNoBf16 {};
  explicit Signature(AssumeNoBf16 /*tag*/) : only_assumes_(true) {}

  // Each takes tensors, of which it leaves out the absent ones. reads() also takes a MicroBatch,
  // and a pointer to its state.
  template <class... Each>
  Signature& reads(Each&... each) {
    return add_all(kRead, each...);
  }
  template <class... Each>
  Signature& writes(Each&... each) {
    return add_all(kWrite, each...);
  }
  template <class... Each>
  Signature& updates(Each&... each) {
    return add_all(kUpdate, each...);
  }
  Signature& reads_or_updates(bool does_update, Tensor& tensor) {
    return add_all(does_update ? kUpdate : kRead, tensor);
  }

  // Marks those of its tensors that go into and come out of matrix products of so much work.
  template <class... Each>
  Signature& multiplies(double work, const Each&... operands) {
    multiply_adds += work;
    for (Argument& argument : *this) argument.is_operand |= ((argument.tensor == &operands) || ...);
    return *this;
  }

  // Marks those of its tensors in which each of its forms may leave what it likes.
  template <class... Each>
  Signature& as_scratch(const Each&... tensors) {
    for (Argument& argument : *this) argument.is_scratch |= ((argument.tensor == &tensors) || ...);
    return *this;
  }

  // Writes `result`, and also `copy` once fusion has put a cast of the result there.
  Signature& writes_with_copy(Tensor& result, Tensor& copy) {
    if (result) writes(result).end()[-1].copy = &copy;
    return writes(copy);
  }

  // For an operation that reads and writes its activations by Tensor::at() and Tensor::set().
  Signature& takes(Types accepted) {
    types = accepted;
    return *this;
  }

  // The tensor that it names last, its result, may take the memory of an input that nothing needs
  // any more.
  Signature& in_place() {
    works_in_place = true;
    return *this;
  }

  // Names a stage that has been fused into it, if that is so.
  Signature& includes(bool is_fused, const char* stage) {
    if (is_fused) fused_stages.at(stage_count_++) = stage;
    return *this;
  }

  Argument* begin() { return arguments_.data(); }
  Argument* end() { return begin() + argument_count_; }

  void bind(const MicroBatch& batch) {
    for (int i = 0; i < batch_count_; ++i) *batches_[i] = batch;
    for (int i = 0; i < state_count_; ++i) *states_[i] = batch.state;
  }

  double multiply_adds = 0;
  std::array<const char*, 12> fused_stages{};
  const char* kernel = nullptr;  // that it was recorded for, and that must prove itself
  Types types = kFp32;
  bool works_in_place = false;
  bool is_only_a_wait = false;  // for work on its tensors, which an earlier operation has started
  bool* fused_sgd = nullptr;    // of an operation that can apply its gradients: see fuse_sgd()

 private:
  template <class... Each>
  Signature& add_all(Access access, Each&... each) {
    (add(access, each), ...);
    return *this;
  }
  void add(Access access, Tensor& tensor, Gradient* gradient = nullptr) {
    if (only_assumes_ && tensor.type == Tensor::bf16) __builtin_unreachable();
    if (!only_assumes_ && tensor)
      arguments_.at(argument_count_++) = {&tensor, gradient, access, false, false, nullptr};
  }
  void add(Access access, Gradient& gradient) { add(access, gradient, &gradient); }
  void add(Access /*access*/, MicroBatch& batch) {
    if (!only_assumes_) batches_.at(batch_count_++) = &batch;
  }
  void add(Access /*access*/, StepState*& state) {
    if (!only_assumes_) states_.at(state_count_++) = &state;
  }

  bool only_assumes_ = false;
  std::array<Argument, 64> arguments_;
  std::array<MicroBatch*, 4> batches_;
  std::array<StepState**, 2> states_;
  int argument_count_ = 0;
  int batch_count_ = 0;
  int state_count_ = 0;
  int stage_count_ = 0;
};

}  // namespace ddp
