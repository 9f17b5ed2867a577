// A linear layer's backward. A row of dx = dy weight is a weighted sum of rows of the weights, and
// a row of dweight = dy^T x one of rows of x. ReLU's backward is the choice of terms: those of a
// unit that was off are left out, which is exact.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// out[i] = (keep ? out[i] : 0) + scale * the sum over j of factor(i, j) * source[j].
struct RowSums {
  uint64_t terms[kBlock];  // bit j of terms[i]: whether row j counts for row i
  const float* factors;    // factor(i, j) = factors[i * i_step + j * j_step]
  ptrdiff_t i_step;
  ptrdiff_t j_step;
  Matrix source;  // at most kBlock rows, and so has `out`
  Matrix out;
  float scale;
  bool keep;
};

// Adds the chosen rows of `source` to Rows sums, with one load for all of them.
template <int Rows, int Width>
HWY_INLINE void add_terms(uint64_t terms, const RowSums& job, int i, const float* source,
                          Vec (*sums)[Width]) {
  const float* factors = job.factors + i * job.i_step;
  const ptrdiff_t stride = job.source.stride();
  for (; terms != 0; terms &= terms - 1) {
    const ptrdiff_t j = std::countr_zero(terms);
    Vec factor[Rows];
    DDP_UNROLL for (int r = 0; r < Rows; ++r) {
      factor[r] = splat(factors[r * job.i_step + j * job.j_step]);
    }
    const float* row = source + j * stride;
    asm("" : "+r"(row));  // or GCC gives each vector an address register of its own
    DDP_UNROLL for (int v = 0; v < Width; ++v) {
      const Vec x = Rows > 1 ? load_once(row + v * kLanes) : load(row + v * kLanes);
      DDP_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = hn::MulAdd(factor[r], x, sums[r][v]);
    }
  }
}

// Width vectors from `col` on, of rows i and, if Rows is 2, i + 1.
template <int Rows, int Width>
HWY_NOINLINE void sum_tile(const RowSums& job, int i, ptrdiff_t col) {
  const uint64_t first = job.terms[i];
  const uint64_t last = job.terms[i + Rows - 1];
  const bool keep = job.keep;
  if ((first | last) == 0 && keep) return;
  float* out = job.out[i] + col;
  const ptrdiff_t stride = job.out.stride();
  Vec sums[Rows][Width];
  DDP_UNROLL for (int r = 0; r < Rows; ++r) {
    DDP_UNROLL for (Vec& sum : sums[r]) sum = splat(0);
    prefetch(out + r * stride, Width * kLanes);
  }
  const float* source = job.source.data + col;
  add_terms<Rows>(first & last, job, i, source, sums);
  if constexpr (Rows == 2) {
    add_terms<1>(first & ~last, job, i, source, sums);
    add_terms<1>(last & ~first, job, i + 1, source, sums + 1);
  }
  const Vec scale = splat(job.scale);
  DDP_UNROLL for (int r = 0; r < Rows; ++r) {
    DDP_UNROLL for (int v = 0; v < Width; ++v) {
      float* to = out + r * stride + v * kLanes;
      store(hn::MulAdd(scale, sums[r][v], keep ? load(to) : splat(0)), to);
    }
  }
}

// A strip of `source` stays in the L1 cache while every output row picks its terms from it.
inline void sum_rows(const RowSums& job, Range vectors) {
  constexpr int kWidth = 6;
  for_each_tile<kWidth>(vectors.begin, vectors.end, [&]<int Width>(int v) HWY_ATTR {
    for_each_tile<2>(0, job.out.rows,
                     [&]<int Rows>(int i) HWY_ATTR { sum_tile<Rows, Width>(job, i, v * kLanes); });
  });
}

// One layer's backward, in parts that threads can share.
struct LinearBackward {
  const LinearParams& layer;
  Matrix x;
  Matrix y;
  Matrix dy;
  GradientTarget target;

  // Those vectors of each row of dx.
  void inputs(Matrix dx, Range vectors) const {
    for_each_block({0, dy.rows}, [&](Range samples) HWY_ATTR {
      for_each_block({0, dy.cols}, [&](Range units) HWY_ATTR {
        RowSums job{{},
                    dy[samples.begin] + units.begin,
                    dy.stride(),
                    1,
                    rows_of(layer.weight, units),
                    rows_of(dx, samples),
                    1,
                    units.begin > 0};
        for (int r = 0; r < samples.size(); ++r) {
          const float* outputs = y[samples.begin + r] + units.begin;
          uint64_t terms = 0;
          for (int64_t u = 0; u < units.size(); ++u) terms |= passes(outputs[u]) << u;
          job.terms[r] = terms;
        }
        sum_rows(job, vectors);
      });
    });
  }

  // Those vectors of those units' weights.
  void weights(Range all_units, Range vectors) const {
    for_each_block({0, dy.rows}, [&](Range samples) HWY_ATTR {
      for_each_block(all_units, [&](Range units) HWY_ATTR {
        RowSums job{{},
                    dy[samples.begin] + units.begin,
                    1,
                    dy.stride(),
                    rows_of(x, samples),
                    rows_of(target.weight, units),
                    target.scale,
                    target.keep || samples.begin > 0};
        for (int r = 0; r < samples.size(); ++r) {
          const float* outputs = y[samples.begin + r] + units.begin;
          for (int u = 0; u < units.size(); ++u) job.terms[u] |= passes(outputs[u]) << r;
        }
        sum_rows(job, vectors);
      });
    });
  }

  void biases(Range all_units) const {
    for_each_block(all_units, [&](Range units) HWY_ATTR {
      float sums[kBlock] = {};
      for (int r = 0; r < dy.rows; ++r) {
        for (int u = 0; u < units.size(); ++u) {
          const uint32_t bits = std::bit_cast<uint32_t>(dy[r][units.begin + u]);
          sums[u] += std::bit_cast<float>(bits & -uint32_t(passes(y[r][units.begin + u])));
        }
      }
      float* bias = target.bias.data + units.begin;
      for (int u = 0; u < units.size(); ++u) {
        bias[u] = (target.keep ? bias[u] : 0) + target.scale * sums[u];
      }
    });
  }

 private:
  // 1 or 0. Without a branch, so that loops over it vectorise.
  uint64_t passes(float output) const { return uint64_t{output > 0} | uint64_t{!layer.relu}; }
};

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
