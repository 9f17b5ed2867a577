// Holds a GPU's operations in bf16 to their plain forms. Each is checked by itself, and both sides
// get the same rounded inputs. So no error is passed on, and each element has a tight bound.
#pragma once

#include "support/backend_test.h"

namespace ddp {

// The plain loops, for a test that makes its operations in fp32. Each that can meet bf16 is also
// checked on `gpu`, in the types that mixed precision can give it.
class PlainBesideBf16 : public PlainLike {
 public:
  PlainBesideBf16(const Backend& in_fp32, Backend& gpu, int terms)
      : PlainLike(in_fp32), gpu_(gpu), terms_(terms) {}
  void run(const Op& op) override;

 private:
  Backend& gpu_;
  int terms_;
};

// The plain loops, for a model. It gets the casts and fusions of `gpu`, on which each operation
// that has a tensor of bf16 is checked. The model goes on with the plain results, rounded.
class PlainInBf16 : public PlainLike {
 public:
  // It does without the fusions that have no plain form.
  PlainInBf16(Backend& gpu, int terms) : PlainLike(gpu), gpu_(gpu), terms_(terms) {
    for (const char* fusion : {"BatchNorm", "DirectConv", "ReshapedConv", "SecondStream"})
      gpu.avoid_kernel(fusion);
  }
  bool has_chains() const override { return gpu_.has_chains(); }
  AttentionForm attention_form(const Tensor& y, int heads) const override {
    return gpu_.attention_form(y, heads);
  }
  void rewrite(OpList& list) override { gpu_.rewrite(list); }
  void run(const Op& op) override;

 private:
  Backend& gpu_;
  int terms_;
};

}  // namespace ddp
