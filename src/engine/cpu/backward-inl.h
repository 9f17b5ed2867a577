// A linear layer's backward. A row of dx = dy weight is a weighted sum of rows of the weights, and
// a row of dweight = dy^T x one of rows of x. Behind a ReLU many of the factors are zero, and where
// it pays, their terms are left out. That changes no result.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// out[i] = (keep ? out[i] : 0) + scale * the sum over j of factor(i, j) * source[j].
struct RowSums {
  uint64_t terms[kBlock];  // bit j of terms[i]: whether factor(i, j) is other than zero
  const float* factors;    // factor(i, j) = factors[i * i_step + j * j_step]
  ptrdiff_t i_step;
  ptrdiff_t j_step;
  Tensor source;  // this and `out` have at most kBlock rows
  Tensor out;
  float scale;
  bool keep;
};

// Computes a tile of `out`: Width vectors from `col` on, in the Rows rows that `rows` lists.
template <int Rows, int Width>
HWY_NOINLINE void sum_tile(const RowSums& job, const int* rows, uint64_t terms, ptrdiff_t col) {
  Vec sums[Rows][Width];
  const float* factors[Rows];
  DDP_UNROLL for (int r = 0; r < Rows; ++r) {
    DDP_UNROLL for (Vec& sum : sums[r]) sum = splat(0);
    factors[r] = job.factors + rows[r] * job.i_step;
    prefetch(job.out[rows[r]] + col, Width * kLanes);
  }
  const ptrdiff_t stride = job.source.stride;
  for (; terms != 0; terms &= terms - 1) {
    const ptrdiff_t j = std::countr_zero(terms);
    Vec factor[Rows];
    DDP_UNROLL for (int r = 0; r < Rows; ++r) factor[r] = splat(factors[r][j * job.j_step]);
    const float* row = job.source[0] + j * stride + col;
    asm("" : "+r"(row));  // or GCC gives each vector an address register of its own
    DDP_UNROLL for (int v = 0; v < Width; ++v) {
      const Vec x = Rows > 1 ? load_once(row + v * kLanes) : load(row + v * kLanes);
      DDP_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = hn::MulAdd(factor[r], x, sums[r][v]);
    }
  }
  const bool keep = job.keep;
  const Vec scale = splat(job.scale);
  DDP_UNROLL for (int r = 0; r < Rows; ++r) {
    float* to = job.out[rows[r]] + col;
    DDP_UNROLL for (int v = 0; v < Width; ++v, to += kLanes) {
      store(hn::MulAdd(scale, sums[r][v], keep ? load(to) : splat(0)), to);
    }
  }
}

// A strip of `source` stays in the L1 cache while all rows take their terms from it. Rows with most
// of the terms go in tiles that share each load; the others go alone, and take only their own.
inline void sum_rows(const RowSums& job, Range vectors) {
  uint64_t all_terms = 0;
  for (int i = 0; i < job.out.count(); ++i) all_terms |= job.terms[i];
  int rows[kBlock];  // the dense ones from the front, and the sparse ones from the back
  int dense_end = 0;
  int sparse_begin = kBlock;
  for (int i = 0; i < job.out.count(); ++i) {
    if (job.terms[i] == 0 && job.keep) continue;
    const bool dense = 4 * std::popcount(job.terms[i]) > 3 * std::popcount(all_terms);
    if (dense) {
      rows[dense_end++] = i;
    } else {
      rows[--sparse_begin] = i;
    }
  }
  for_each_tile<6>(vectors.begin, vectors.end, [&]<int Width>(int v) HWY_ATTR {
    for_each_tile<kRegisters / 8>(0, dense_end, [&]<int Rows>(int n) HWY_ATTR {
      sum_tile<Rows, Width>(job, rows + n, all_terms, v * kLanes);
    });
    for (int n = sparse_begin; n < kBlock; ++n) {
      sum_tile<1, Width>(job, rows + n, job.terms[rows[n]], v * kLanes);
    }
  });
}

// One layer's backward, in parts that threads can share.
struct BackwardParts : LinearBackward {
  // Computes that range of vectors in each row of dx.
  void inputs(Range vectors) const {
    for_each_block(all_rows(), [&](Range samples) HWY_ATTR {
      for_each_block({0, dy.cols()}, [&](Range units) HWY_ATTR {
        HWY_ALIGN float dz[kBlock][kRow];
        RowSums job{.terms = {},
                    .factors = dz[0],
                    .i_step = kRow,
                    .j_step = 1,
                    .source = rows_of(weight, units),
                    .out = rows_of(dx, samples),
                    .scale = 1,
                    .keep = units.begin > 0};
        for (int r = 0; r < samples.size(); ++r) {
          uint64_t terms = 0;
          for (int64_t u = 0; u < units.size(); ++u) {
            dz[r][u] = before_relu(samples.begin + r, units.begin + u);
            terms |= static_cast<uint64_t>(dz[r][u] != 0) << u;
          }
          job.terms[r] = terms;
        }
        sum_rows(job, vectors);
      });
    });
  }

  // Computes that range of vectors in the weight gradient's rows for those units.
  void weights(Range all_units, Range vectors) const {
    for_each_block(all_rows(), [&](Range samples) HWY_ATTR {
      for_each_block(all_units, [&](Range units) HWY_ATTR {
        HWY_ALIGN float dz[kBlock][kRow];
        RowSums job{.terms = {},
                    .factors = dz[0],
                    .i_step = 1,
                    .j_step = kRow,
                    .source = rows_of(x, samples),
                    .out = rows_of(dweight, units),
                    .scale = gradient_scale(),
                    .keep = dweight.accumulate || samples.begin > 0};
        for (int r = 0; r < samples.size(); ++r) {
          for (int u = 0; u < units.size(); ++u) {
            dz[r][u] = before_relu(samples.begin + r, units.begin + u);
            job.terms[u] |= static_cast<uint64_t>(dz[r][u] != 0) << r;
          }
        }
        sum_rows(job, vectors);
      });
    });
  }

  void biases(Range all_units) const {
    for_each_block(all_units, [&](Range units) HWY_ATTR {
      float sums[kBlock] = {};
      for (int r = 0; r < dy.rows(); ++r) {
        for (int u = 0; u < units.size(); ++u) sums[u] += before_relu(r, units.begin + u);
      }
      for (int u = 0; u < units.size(); ++u)
        dbias.put(0, units.begin + u, gradient_scale() * sums[u]);
    });
  }

 private:
  static constexpr int kRow = row_stride(kBlock);

  Range all_rows() const { return {0, static_cast<int>(dy.rows())}; }

  // dy, or 0 where the ReLU was off. Without a branch, so that loops over it vectorise.
  float before_relu(int sample, ptrdiff_t unit) const {
    const uint32_t passes = static_cast<uint32_t>((relu_y ? relu_y : dy)[sample][unit] > 0) |
                            static_cast<uint32_t>(!relu_y);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(dy[sample][unit]) & -passes);
  }
};

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
