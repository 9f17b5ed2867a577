#pragma once

#include "engine/cpu/host_chain.h"
#include "engine/cpu/plain_backend.h"

namespace ddp {

// The loops of ops/loops.h. A thread takes its own copy of the operation, which stays in registers.
class HostLoops {
 public:
  HostLoops(PlainBackend& backend, ThreadPool& pool) : backend_(backend), pool_(pool) {}

  template <class Op>
  void elements(const Tensor& all, const Op& op) {
    split(all.rows(), all.cols(), [&](int begin, int end) {
      const Op own = in_fp32(op);
      for (int r = begin, cols = all.cols(); r < end; ++r) {
#pragma omp simd
        for (int c = 0; c < cols; ++c) own.element(r, c);
      }
    });
  }

  template <class Op>
  void rows(int64_t count, int cols, const Op& op) {
    split(count, cols, [&](int begin, int end) {
      const Op own = in_fp32(op);
      for (int r = begin; r < end; ++r) own.row(r, OneLane());
    });
  }

  template <class Op>
  void total(const Tensor& all, const Op& op) {
    Sums sums;
    for (int r = 0; r < all.rows(); ++r) sums += op.row(r, OneLane());
    op.finish(sums);
  }

  // Neighbouring columns go together, since they share their cache lines.
  template <class Op>
  void columns(const Tensor& all, const Op& op) {
    constexpr int kWidth = 256;
    split(all.cols(), all.rows(), [&](int begin, int end) {
      const Op own = in_fp32(op);
      for (int first = begin; first < end; first += kWidth) {
        const int width = std::min(kWidth, end - first);
        double sums[2][kWidth]{};
        for (int r = 0; r < all.rows(); ++r) {
#pragma omp simd
          for (int c = 0; c < width; ++c) add(own.terms(r, first + c), sums[0][c], sums[1][c]);
        }
        for (int c = 0; c < width; ++c) op.finish(first + c, {sums[0][c], sums[1][c]});
      }
    });
  }

  void multiply(const BatchedMatmul& op) { backend_.multiply(op); }

  template <class Pass>
  void chain(const Pass& op) {
    run_chain_on_host(op);
  }

  // Memory for as long as the operation runs, where it was recorded for a kernel that needs none.
  Tensor temporary(Tensor shape) {
    shape.data = temporaries_.emplace_back(backend_.allocate(shape.bytes())).get();
    return shape;
  }

 private:
  static void add(Terms terms, double& first, double& second) {
    first += terms.first;
    second += terms.second;
  }

  // The host has no bf16 activations. Told so, the compiler leaves out that branch, and vectorises
  // the loops.
  template <class Op>
  [[gnu::flatten, gnu::always_inline]] static Op in_fp32(Op op) {
    Signature assumption(Signature::AssumeNoBf16{});
    constexpr bool kIsDeclared = requires { op.declare(assumption); };
    constexpr bool kMovesBf16 = std::is_same_v<Op, CopyBlocks> || std::is_same_v<Op, AddParts>;
    if constexpr (kIsDeclared && !kMovesBf16) op.declare(assumption);
    return op;
  }

  template <class Body>
  void split(int64_t count, int64_t elements_each, const Body& body) {
    pool_.parallel_for(kWorkPerElement * static_cast<double>(count * elements_each), count, body);
  }

  PlainBackend& backend_;
  ThreadPool& pool_;
  std::vector<std::shared_ptr<void>> temporaries_;
};

template <class Own>
void run_on_host(const Own& op, HostLoops& on) {
  op.run(on);
}

}  // namespace ddp
