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

  bool run(const Op& op) override {
    return std::visit([this](const auto& own) { return tuned(own); }, op);
  }

  void multiply_each(const Products& op) override {
    with_scratch(kPacked, static_cast<double>(op.c.size()) * op.a.cols(), op.c.count(),
                 [&](float* packed, int begin, int end) HWY_ATTR {
                   for (int n = begin; n < end; ++n) {
                     HWY_NAMESPACE::multiply({{op.a.slice(n, 1), op.a.transposed},
                                              {op.b.slice(n, 1), op.b.transposed},
                                              op.c.slice(n, 1),
                                              op.scale},
                                             packed);
                   }
                 });
  }

  void multiply(Factor a, Factor b, bool keep, Tensor c) override {
    in_parallel({a, b, c, 1, keep});
  }

 private:
  template <class Other>
  bool tuned(const Other& /*op*/) {
    return false;
  }

  // finish(r, c, z) gets each vector of the result, with its bias.
  template <class Finish>
  bool forward(const Linear& op, const Finish& finish) {
    if (!op.y.is_aligned()) return false;
    in_parallel({{op.x}, transposed(op.weight), op.y, 1, false, /*is_padded=*/true},
                [=](Range rows, Range cols) HWY_ATTR {
                  for_each_vector(rows, cols, [=](int r, int c) HWY_ATTR {
                    finish(r, c,
                           hn::Add(load(op.y[r] + c), op.bias ? load(op.bias[0] + c) : splat(0)));
                  });
                });
    return true;
  }

  bool tuned(const Linear& op) {
    return forward(op, [y = op.y, floor = op.relu ? 0 : -INFINITY](int r, int c, Vec z)
                           HWY_ATTR { store(at_least(splat(floor), z), y[r] + c); });
  }
  bool tuned(const WithCopies<Linear>& op) { return tuned(op.part); }

  bool tuned(const LinearGelu& op) {
    return forward(op.first, [gelu = op.second](int r, int c, Vec z) HWY_ATTR {
      store(z, gelu.x[r] + c);
      store(gelu_of(gelu.function, z).y, gelu.y[r] + c);
    });
  }

  bool tuned(const LinearAdd& op) {
    return forward(op.first, [sum = op.second](int r, int c, Vec z) HWY_ATTR {
      __builtin_prefetch(sum.b[r + kStrip] + c);
      store(hn::Add(z, load(sum.b[r] + c)), sum.y[r] + c);
    });
  }

  bool tuned(const LinearBackward& op) {
    if (!op.dy.is_aligned()) return false;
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
    if (op.dx) in_parallel({{op.dy}, {op.weight}, op.dx});
    if (op.dweight)
      in_parallel(
          {transposed(op.dy), {op.x}, op.dweight, op.gradient_scale(), op.dweight.accumulate});
    return true;
  }

  bool tuned(const GeluLinearBackward& op) {
    const LinearBackward& layer = op.layer;
    if (!layer.x.is_aligned() || !layer.dy.is_aligned()) return false;
    const auto through_gelu = [x = layer.x, dx = layer.dx, form = op.gelu](int r, int c) HWY_ATTR {
      __builtin_prefetch(x[r + kStrip] + c);
      const GeluVectors gelu = gelu_of(form, load(x[r] + c));
      store(gelu.y, x[r] + c);
      store(hn::Mul(load(dx[r] + c), gelu.slope), dx[r] + c);
    };
    in_parallel({{layer.dy}, {layer.weight}, layer.dx, 1, false, /*is_padded=*/true},
                [&](Range rows, Range cols)
                    HWY_ATTR { for_each_vector(rows, cols, through_gelu); });
    return tuned(op.to_weights());
  }

  bool tuned(const Activation<Gelu>& op) {
    return each_vector(op.y, [=](int r, int c) HWY_ATTR {
      store(gelu_of(op.function, load(op.x[r] + c)).y, op.y[r] + c);
    });
  }

  bool tuned(const ActivationBackward<Gelu>& op) {
    return each_vector(op.dx, [=](int r, int c) HWY_ATTR {
      store(hn::Mul(load(op.dy[r] + c), gelu_of(op.function, load(op.saved[r] + c)).slope),
            op.dx[r] + c);
    });
  }

  bool tuned(const LayerNorm& op) {
    if (!op.x.is_aligned()) return false;
    pool_.parallel_for(work(op.x), op.x.rows(), [&](int begin, int end) {
      normalise_rows(op, {begin, end});
    });
    return true;
  }

  bool tuned(const LayerNormBackward& op, const Tensor& shortcut = {}) {
    if (!op.x.is_aligned()) return false;
    sum_rows(
        op.x, 2,
        [&](Range rows, float* sums) {
          normalise_rows_backward(op, shortcut, rows, sums, sums + op.x.stride);
        },
        [&](int c, Sums sums) { op.finish(c, sums); });
    return true;
  }
  bool tuned(const LayerNormBackwardAdd& op) { return tuned(op.first, op.second.a); }

  bool tuned(const Loss& op) {
    if (op.logits.rank != 3 || op.labels.type != Tensor::i32 ||
        op.criterion.kind != Criterion::cross_entropy || op.criterion.smoothing != 0)
      return false;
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
    return true;
  }

  bool tuned(const Attention& op) {
    return each_head(op, op.y, [&](const HeadAttention& head) { head.forward(op.y); });
  }
  bool tuned(const AttentionBackward& op) {
    return each_head(op, op.dy, [&](const HeadAttention& head) { head.backward(op.dy, op.dx); });
  }

  template <class Direction, class Visit>
  bool each_head(const Direction& op, const Tensor& y, const Visit& visit) {
    with_scratch(kPacked + floats_for_attention(y.area()), 2.0 * y.size() * y.area(),
                 y.count() * op.heads, [&](float* memory, int begin, int end) {
                   for (int i = begin; i < end; ++i)
                     visit(HeadAttention(op.heads, op.mask, op.x, y.cols(), i, memory));
                 });
    return true;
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
  bool each_vector(const Tensor& all, const Visit& visit) {
    if (!all.is_aligned()) return false;
    pool_.parallel_for(work(all), all.rows(), [&](int begin, int end) HWY_ATTR {
      for_each_vector({begin, end}, {0, all.cols()}, visit);
    });
    return true;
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
