#include "engine/cpu/token_kernels.h"

#include <algorithm>
#include <cmath>

#include "engine/cpu/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/cpu/token_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "engine/cpu/simd-inl.h"

#include "engine/cpu/gemm-inl.h"
#include "engine/cpu/tokens-inl.h"

#include "engine/cpu/attention-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

class FastTokenKernels final : public TokenKernels {
 public:
  FastTokenKernels(Backend& memory, ThreadPool& pool) : memory_(memory), pool_(pool) {}

  bool has_kernel(const Op& op) const override {
    return op.visit([](const auto& own) { return suits(own); });
  }
  void run(const Op& op) override {
    op.visit([this](const auto& own) { tuned(own); });
  }

  void multiply_each(const BatchedMatmul& op) override {
    with_scratch(kPacked, static_cast<double>(op.c.size()) * op.a.cols(), op.c.count(),
                 [&](float* packed, int begin, int end) HWY_ATTR {
                   for (int n = begin; n < end; ++n) {
                     HWY_NAMESPACE::multiply({.a = {op.a.slice(n, 1), op.a.transposed},
                                              .b = {op.b.slice(n, 1), op.b.transposed},
                                              .c = op.c.slice(n, 1),
                                              .scale = op.scale},
                                             packed);
                   }
                 });
  }

  void multiply(Operand a, Operand b, bool keep, Tensor c) override {
    in_parallel({.a = a, .b = b, .c = c, .keep = keep});
  }

 private:
  template <class Other>
  static bool suits(const Other& /*op*/) {
    return false;
  }
  template <class Other>
  void tuned(const Other& /*op*/) {}

  static bool suits(const Linear& op) { return op.y.is_aligned(); }
  void tuned(const Linear& op) {
    in_parallel({.a = {op.x}, .b = transposed(op.weight), .c = op.y, .is_padded = true},
                [&](Range rows, Range cols) { finish_linear(op, rows, cols); });
  }

  static bool suits(const LinearBackward& op) {
    return op.dy.is_aligned() && (!op.has_gelu || op.x.is_aligned());
  }
  void tuned(const LinearBackward& op) {
    if (op.relu_y) {
      each_vector(op.dy, [=](int r, int c) HWY_ATTR {
        store(hn::IfThenElseZero(hn::Gt(load(op.relu_y[r] + c), splat(0)), load(op.dy[r] + c)),
              op.dy[r] + c);
      });
    }
    if (op.dbias) {
      sum_rows(
          op.dy, 1,
          [&](Range rows, float* sums) HWY_ATTR {
            for_each_vector(rows, {0, op.dy.cols()}, [dy = op.dy, sums](int r, int c) HWY_ATTR {
              add_to(sums + c, load(dy[r] + c));
            });
          },
          [&](int c, Sums sums) { op.dbias.put(0, c, op.gradient_scale() * sums.first); });
    }
    if (op.has_gelu) {
      in_parallel({.a = {op.dy}, .b = {op.weight}, .c = op.dx, .is_padded = true},
                  [&](Range rows, Range cols) { through_gelu(op, rows, cols); });
    } else if (op.dx) {
      in_parallel({.a = {op.dy}, .b = {op.weight}, .c = op.dx});
    }
    if (!op.dweight) return;
    in_parallel({.a = transposed(op.dy),
                 .b = {op.x},
                 .c = op.dweight,
                 .scale = op.gradient_scale(),
                 .keep = op.dweight.accumulate});
  }

  static bool suits(const Activation<Gelu>& op) { return op.y.is_aligned(); }
  void tuned(const Activation<Gelu>& op) {
    each_vector(op.y, [=](int r, int c) HWY_ATTR {
      store(gelu_of(op.function, load(op.x[r] + c)).y, op.y[r] + c);
    });
  }

  static bool suits(const ActivationBackward<Gelu>& op) { return op.dx.is_aligned(); }
  void tuned(const ActivationBackward<Gelu>& op) {
    each_vector(op.dx, [=](int r, int c) HWY_ATTR {
      store(hn::Mul(load(op.dy[r] + c), gelu_of(op.function, load(op.saved[r] + c)).slope),
            op.dx[r] + c);
    });
  }

  static bool suits(const LayerNorm& op) { return op.x.is_aligned(); }
  void tuned(const LayerNorm& op) {
    pool_.parallel_for(work(op.x), op.x.rows(), [&](int begin, int end) {
      normalise_rows(op, {begin, end});
    });
  }

  static bool suits(const LayerNormBackward& op) { return op.x.is_aligned(); }
  void tuned(const LayerNormBackward& op) {
    sum_rows(
        op.x, 2,
        [&](Range rows, float* sums) {
          normalise_rows_backward(op, rows, sums, sums + op.x.stride);
        },
        [&](int c, Sums sums) { op.finish(c, sums); });
  }

  static bool suits(const Loss& op) {
    return op.logits.rank == 3 && op.labels.type == Tensor::i32 &&
           op.criterion.kind == Criterion::cross_entropy && op.criterion.smoothing == 0;
  }
  void tuned(const Loss& op) {
    const Tensor rows = matrix_at(scratch(2 * op.logits.rows()), op.logits.rows(), 2, 2);
    pool_.parallel_for(work(op.logits), rows.rows(), [&](int begin, int end) {
      for (int r = begin; r < end; ++r) {
        const Sums sums = cross_entropy_of_row(op, r);
        rows[r][0] = static_cast<float>(sums.first);
        rows[r][1] = static_cast<float>(sums.second);
      }
    });
    Sums total;
    for (int r = 0; r < rows.rows(); ++r) total += {rows[r][0], rows[r][1]};
    op.finish(total);
  }

  static bool suits(const Attention& /*op*/) { return true; }
  void tuned(const Attention& op) {
    each_head(op, op.y, [&](const HeadAttention& head) { head.forward(op.y); });
  }

  static bool suits(const AttentionBackward& /*op*/) { return true; }
  void tuned(const AttentionBackward& op) {
    each_head(op, op.dy, [&](const HeadAttention& head) { head.backward(op.dy, op.dx); });
  }

  template <class Direction, class Visit>
  void each_head(const Direction& op, const Tensor& y, const Visit& visit) {
    const int tokens = op.mask.tokens_of(y);
    const int count = op.mask.count_of(y);
    // Packed samples differ in length, so each thread takes some heads of every sample.
    const auto number_of = [&](int i) {
      return op.mask.offsets ? i % count * op.heads + i / count : i;
    };
    with_scratch(kPacked + floats_for_attention(tokens), 2.0 * y.size() * tokens, count * op.heads,
                 [&](float* memory, int begin, int end) {
                   for (int i = begin; i < end; ++i)
                     visit(HeadAttention(op.heads, op.mask, op.x, y.cols(), number_of(i), memory));
                 });
    const ClearSurplus surplus = op.surplus();
    for (int r = 0; op.mask.offsets && r < y.rows(); ++r) surplus.row(r, OneLane());
  }

  // Threads share c's rows, and then each packs all of b. So where it is wide, they share its
  // panels.
  template <class Finish>
  void in_parallel(const Product& op, const Finish& finish) {
    const Range rows{0, static_cast<int>(op.c.rows())};
    const Range cols{0, op.c.cols()};
    const bool by_rows = rows.end >= cols.end;
    const int unit = by_rows ? kStrip : kPanel;
    const int count = std::max(rows.end, cols.end);
    with_scratch(kPacked, static_cast<double>(op.c.size()) * op.a.inner(),
                 (count + unit - 1) / unit, [&](float* packed, int begin, int end) HWY_ATTR {
                   const Range own{begin * unit, std::min(end * unit, count)};
                   HWY_NAMESPACE::multiply(op, by_rows ? own : rows, by_rows ? cols : own, packed,
                                           finish);
                 });
  }
  void in_parallel(const Product& op) {
    in_parallel(op, [](Range, Range) {});
  }

  template <class Visit>
  void each_vector(const Tensor& all, const Visit& visit) {
    pool_.parallel_for(work(all), all.rows(), [&](int begin, int end) HWY_ATTR {
      for_each_vector({begin, end}, {0, all.cols()}, visit);
    });
  }

  // add(rows, sums) adds a block's terms to sums (kinds, x's stride), and finish(c, sums) gets the
  // totals. The blocks are the same for any number of threads.
  template <class AddBlock, class Finish>
  void sum_rows(const Tensor& x, int kinds, const AddBlock& add, const Finish& finish) {
    constexpr int kRows = 128;
    const auto rows = static_cast<int>(x.rows());
    const int blocks = (rows + kRows - 1) / kRows;
    const int width = kinds * x.stride;
    const Tensor sums = matrix_at(scratch(size_t{1} * blocks * width), blocks, width, width);
    pool_.parallel_for(work(x), blocks, [&](int begin, int end) HWY_ATTR {
      std::fill(sums[begin], sums[end], 0.0F);
      for (int i = begin; i < end; ++i)
        add(Range{i * kRows, std::min((i + 1) * kRows, rows)}, sums[i]);
    });
    for (int c = 0; c < x.cols(); ++c) {
      Sums total;
      for (int i = 0; i < blocks; ++i) total += {sums[i][c], sums[i][width - x.stride + c]};
      finish(c, total);
    }
  }

  // Calls body(so many floats of its own, begin, end) on each thread.
  template <class Body>
  void with_scratch(size_t floats, double work, int count, const Body& body) {
    float* all = scratch(floats * pool_.parts(work));
    pool_.parallel_for_numbered(work, count, [&](int thread, int begin, int end) HWY_ATTR {
      if (begin < end) body(all + thread * floats, begin, end);
    });
  }

  float* scratch(size_t floats) { return scratch_.at_least(floats, memory_); }

  Backend& memory_;
  ThreadPool& pool_;
  ScratchFloats scratch_;
};

std::unique_ptr<TokenKernels> make_kernels(Backend& memory, ThreadPool& pool) {
  return std::make_unique<FastTokenKernels>(memory, pool);
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp {

HWY_EXPORT(make_kernels);

std::unique_ptr<TokenKernels> make_token_kernels(Backend& memory, ThreadPool& pool) {
  return HWY_DYNAMIC_DISPATCH(make_kernels)(memory, pool);
}

}  // namespace ddp
#endif
