#include "cuda/autocast.h"

#include <map>
#include <set>

namespace ddp::cuda {
namespace {

// Tensor cores take bf16 eight channels at a time. A first layer has too few, unless it is
// unfolded.
bool multiplies_in_bf16(const Op& op) {
  const auto fits = [](const auto& conv) {
    return conv.reshaping.kind == Reshaping::unfolded ||
           (conv.weight.count() % 8 == 0 && conv.weight.cols() % 8 == 0);
  };
  if (const auto* conv = op.get_if<Conv>()) return fits(*conv);
  if (const auto* conv = op.get_if<ConvBackward>()) return fits(*conv);
  return true;
}

class Autocast {
 public:
  explicit Autocast(OpList& list) : list_(list) {
    Ops recorded;
    recorded.swap(list.ops);
    for (Op& op : recorded) {
      for (const Signature::Argument& argument : op.signature()) {
        if (argument.access == Signature::kUpdate) updated_.insert(argument.tensor->data);
      }
    }
    for (Op& op : recorded) append(op);
  }

 private:
  void append(Op& op) {
    const bool in_bf16 = multiplies_in_bf16(op);
    Signature signature = op.signature();
    const auto takes_any_type = [&](const Tensor& tensor) {
      return signature.types != Signature::kFp32 && Storage::of(tensor).per_sample;
    };

    bool gives_fp32 = signature.types == Signature::kAnyToFp32;
    for (const Signature::Argument& argument : signature) {
      Tensor& x = *argument.tensor;
      if (argument.access != Signature::kRead || x.type != Tensor::f32) continue;
      const bool wants_bf16 =
          argument.is_operand ? in_bf16 : takes_any_type(x) && passes_as_bf16_.count(x.data) > 0;
      gives_fp32 |= takes_any_type(x) && !wants_bf16;
      x = converted(x, wants_bf16 ? Tensor::bf16 : Tensor::f32);
    }

    Ops afterwards;
    for (const Signature::Argument& argument : signature) {
      Tensor& y = *argument.tensor;
      if (argument.access == Signature::kRead || y.type != Tensor::f32) continue;
      copies_.erase(y.data);
      const Storage& storage = Storage::of(y);
      const bool follows_bf16 =
          storage.gradient_of != nullptr ? is_bf16_.count(storage.gradient_of) > 0 : !gives_fp32;
      const bool writes_bf16 = argument.is_operand ? in_bf16 : takes_any_type(y) && follows_bf16;
      const bool stays_fp32 =
          storage.array != nullptr || storage.is_output || updated_.count(y.data) > 0;

      if (!stays_fp32 && (writes_bf16 || argument.is_operand)) passes_as_bf16_.insert(y.data);
      if (!writes_bf16 || argument.access == Signature::kUpdate) continue;
      if (stays_fp32) {
        afterwards.push_back(write_through_bf16(argument));
      } else {
        is_bf16_.insert(y.data);
        y.type = Tensor::bf16;
      }
    }
    list_.ops.push_back(op);
    list_.ops.insert(list_.ops.end(), afterwards.begin(), afterwards.end());
  }

  // x in that type. It is cast once, however many read it, unless the model keeps a copy of it.
  Tensor converted(Tensor x, Tensor::Type type) {
    x.type = is_bf16_.count(x.data) > 0 ? Tensor::bf16 : Tensor::f32;
    if (x.type == type) return x;
    Tensor copy = x.with_type(type);
    void*& known = copies_[x.data];
    if (const Storage& parameter = Storage::of(x);
        known == nullptr && parameter.bf16_array != nullptr)
      known = list_.make(copy, {parameter.bf16_array, parameter.offset}).data;
    const bool is_new = known == nullptr;
    if (is_new) known = list_.like(copy).data;
    copy.data = known;
    if (is_new) list_.ops.emplace_back(Cast{x, copy});
    return copy;
  }

  // Gives the argument a tensor of bf16, and returns what brings that to the one that it had.
  Op write_through_bf16(const Signature::Argument& argument) {
    const Tensor narrow = list_.like(argument.tensor->with_type(Tensor::bf16));
    const Op widen = argument.gradient != nullptr ? Op(Accumulate{narrow, *argument.gradient})
                                                  : Op(Cast{narrow, *argument.tensor});
    *argument.tensor = narrow;
    if (argument.gradient != nullptr) argument.gradient->accumulate = false;
    return widen;
  }

  OpList& list_;
  // All go by a tensor's `data`.
  std::set<const void*> updated_;
  std::set<const void*> is_bf16_;
  std::set<const void*> passes_as_bf16_;  // those, and the results of products that had to be fp32
  std::map<const void*, void*> copies_;   // in the other type
};

}  // namespace

void autocast(OpList& list) { const Autocast pass(list); }

}  // namespace ddp::cuda
