// The proof of a kernel that does one operation's work: see proof.h. It takes the job's own
// operation, with two samples of few tokens or pixels, and random inputs.
#pragma once

#include "cuda/fusion_pass.h"
#include "engine/ops/backend.h"
#include "engine/ops/gpu.h"

namespace ddp::cuda {

class OperationProof {
 public:
  // It keeps nothing of the list.
  OperationProof(const Ops& ops, size_t index);

  // Of what the pass makes of those operations.
  OperationProof(Ops plain, const FusionPass& pass);

  // Of a small linear layer, forward and backward.
  static OperationProof of_products(Precision precision);

  // Operations with the same subject need one proof between them.
  static std::string subject_of(Ops ops);

  // Returns what is wrong, or nothing.
  std::string fault_on(Backend& gpu, Backend& host) const;

 private:
  OperationProof() = default;

  void shrink(int tokens);

  OpList list_;
  Ops plain_;                // if they are not the list's own
  int largest_integer_ = 0;  // among the inputs: a label, an id or a length
};

}  // namespace ddp::cuda
