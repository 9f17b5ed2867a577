// GELU, epilogues, layer norm and the loss, on rows that are aligned. Their padding stays zero.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// The first coefficient is that of the highest power.
template <class... Rest>
HWY_INLINE Vec polynomial(Vec x, float first, Rest... rest) {
  Vec sum = splat(first);
  ((sum = hn::MulAdd(sum, x, splat(rest))), ...);
  return sum;
}

// e^x = 2^n e^r, for x up to 50. Unlike Highway's it keeps a NaN. It stops at e^-50, which is
// negligible beside 1, since smaller values would make denormal products.
HWY_INLINE Vec exponential(Vec x) {
  const hn::RebindToSigned<Floats> ints;
  const Vec rounder = splat(0x1.8p23F + 127);  // leaves the biased n in the sum's last bits
  x = at_least(splat(-50), x);
  const Vec biased = hn::MulAdd(x, splat(1.44269504F), rounder);
  const Vec n = hn::Sub(biased, rounder);
  const Vec r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  return hn::Mul(polynomial(r, 1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1.0F, 1.0F),
                 hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(ints, biased))));
}

struct GeluVectors {
  Vec y, slope;
};

// One exponential serves both GELU and its slope. The exact form's tail is 26.2.17 of Abramowitz
// and Stegun.
HWY_INLINE GeluVectors gelu_of(Gelu form, Vec x) {
  const Vec one = splat(1);
  const Vec magnitude = hn::Abs(x);
  const Vec square = hn::Mul(x, x);
  Vec tail;  // the probability beyond |x|
  Vec density;
  if (form.by_tanh) {
    const Vec odds =
        exponential(hn::Mul(magnitude, polynomial(square, -0.071354816F, -1.59576912F)));
    tail = hn::Div(odds, hn::Add(one, odds));
    density =
        hn::Mul(hn::NegMulAdd(tail, tail, tail), polynomial(square, 0.21406444F, 1.59576912F));
  } else {
    const Vec t = hn::Div(one, hn::MulAdd(magnitude, splat(0.2316419F), one));
    density = hn::Mul(exponential(hn::Mul(square, splat(-0.5F))), splat(0.39894228F));
    tail = hn::Mul(hn::Mul(density, t), polynomial(t, 1.330274429F, -1.821255978F, 1.781477937F,
                                                   -0.356563782F, 0.319381530F));
  }
  const Vec cdf = hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(one, tail));
  return {hn::Mul(x, cdf), hn::MulAdd(x, density, cdf)};
}

// Linear::finish() for a strip of the product, while that is still in the cache.
inline void finish_linear(const Linear& op, Range rows, Range cols) {
  const Tensor y = op.y;
  const Tensor output = op.output();
  const auto with_bias = [y, bias = op.bias](int r, int c) HWY_ATTR {
    return hn::Add(load(y[r] + c), bias ? load(bias[0] + c) : splat(0));
  };
  if (op.epilogue.activation == Epilogue::gelu) {
    for_each_vector(rows, cols, [&, form = op.epilogue.gelu_form](int r, int c) HWY_ATTR {
      const Vec z = with_bias(r, c);
      store(z, y[r] + c);
      store(gelu_of(form, z).y, output[r] + c);
    });
  } else {
    const Vec floor = splat(op.epilogue.activation == Epilogue::relu ? 0 : -INFINITY);
    for_each_vector(rows, cols, [&](int r, int c) HWY_ATTR {
      store(at_least(floor, with_bias(r, c)), output[r] + c);
    });
  }
  for (int r = rows.begin; op.epilogue.drops() && r < rows.end; ++r) {
    const DropoutFactors factors(op.epilogue.dropout, y, r);
    float* row = output[r];
    for (int c = cols.begin; c < cols.end; ++c) row[c] *= factors[c];
  }
  if (const Tensor residual = op.epilogue.residual) {
    for_each_vector(rows, cols, [&](int r, int c) HWY_ATTR {
      __builtin_prefetch(residual[r + kStrip] + c);
      add_to(output[r] + c, load(residual[r] + c));
    });
  }
}

// LinearBackward::through_gelu() for a strip of dx.
inline void through_gelu(const LinearBackward& op, Range rows, Range cols) {
  for_each_vector(rows, cols, [x = op.x, dx = op.dx, form = op.gelu](int r, int c) HWY_ATTR {
    __builtin_prefetch(x[r + kStrip] + c);
    const GeluVectors gelu = gelu_of(form, load(x[r] + c));
    store(gelu.y, x[r] + c);
    store(hn::Mul(load(dx[r] + c), gelu.slope), dx[r] + c);
  });
}

// v, with zeros from the column `end` on. Its first lane is column c.
HWY_INLINE Vec before(int end, int c, Vec v) {
  return c + kLanes <= end ? v : hn::IfThenElseZero(hn::FirstN(kFloats, std::max(end - c, 0)), v);
}

inline void normalise_rows(const LayerNorm op, Range rows) {
  const int n = op.x.cols();
  for (int r = rows.begin; r < rows.end; ++r) {
    const float* x = op.x[r];
    prefetch(op.x[r + 2], n);
    Vec sum = splat(0);
    for (int c = 0; c < n; c += kLanes)
      sum = hn::Add(sum, before(n, c, hn::Sub(load(x + c), splat(x[0]))));
    const float mean = x[0] + sum_of(sum) / n;
    op.moments[r][0] = mean;
    Vec squares = splat(0);
    for (int c = 0; c < n; c += kLanes) {
      const Vec offset = before(n, c, hn::Sub(load(x + c), splat(mean)));
      squares = hn::MulAdd(offset, offset, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / n + op.eps);
    op.moments[r][1] = scale;
    for (int c = 0; c < n; c += kLanes) {
      const Vec normal = hn::Mul(hn::Sub(load(x + c), splat(mean)), splat(scale));
      store(hn::MulAdd(normal, load(op.weight[0] + c), load(op.bias[0] + c)), op.y[r] + c);
    }
  }
}

// Writes those rows of dx, and adds their terms to dbias and dweight.
inline void normalise_rows_backward(const LayerNormBackward op, Range rows, float* dbias,
                                    float* dweight) {
  const Tensor& shortcut = op.shortcut;
  const int n = op.x.cols();
  for (int r = rows.begin; r < rows.end; ++r) {
    prefetch(op.x[r + 2], n);
    if (shortcut) prefetch(shortcut[r + 1], n);
    const Vec mean = splat(op.moments[r][0]);
    const Vec scale = splat(op.moments[r][1]);
    const auto normal = [&](int c)
                            HWY_ATTR { return hn::Mul(hn::Sub(load(op.x[r] + c), mean), scale); };
    const auto scaled = [&](int c) HWY_ATTR {
      return hn::Mul(load(op.dy[r] + c), load(op.weight[0] + c));
    };
    Vec mean_dy = splat(0);
    Vec mean_dy_x = splat(0);
    for (int c = 0; c < n; c += kLanes) {
      mean_dy = hn::Add(mean_dy, scaled(c));
      mean_dy_x = hn::MulAdd(scaled(c), normal(c), mean_dy_x);
      add_to(dweight + c, hn::Mul(load(op.dy[r] + c), normal(c)));
      add_to(dbias + c, load(op.dy[r] + c));
    }
    mean_dy = splat(sum_of(mean_dy) / n);
    mean_dy_x = splat(sum_of(mean_dy_x) / n);
    for (int c = 0; c < n; c += kLanes) {
      const Vec rest =
          before(n, c, hn::NegMulAdd(mean_dy_x, normal(c), hn::Sub(scaled(c), mean_dy)));
      store(hn::MulAdd(scale, rest, shortcut ? load(shortcut[r] + c) : splat(0)), op.dx[r] + c);
    }
  }
}

// As Loss::row(), for plain cross-entropy.
inline Sums cross_entropy_of_row(const Loss& op, int r) {
  const int label = op.label_of(r);
  if (label < 0) return op.row(r, OneLane());
  const float* z = op.logits[r];
  const int n = op.logits.cols();
  Vec top = splat(z[0]);
  for (int c = 0; c < n; c += kLanes)
    top = hn::Max(top,
                  hn::IfThenElse(hn::FirstN(kFloats, std::min(n - c, kLanes)), load(z + c), top));
  const float largest = hn::GetLane(hn::MaxOfLanes(kFloats, top));
  Vec sums = splat(0);
  for (int c = 0; c < n; c += kLanes) {
    const Vec power = before(n, c, exponential(hn::Sub(load(z + c), splat(largest))));
    if (op.dlogits) store(power, op.dlogits[r] + c);
    sums = hn::Add(sums, power);
  }
  const float sum = sum_of(sums);
  if (op.dlogits) {
    float* dz = op.dlogits[r];
    const float scale = op.batch.scale * op.weight * op.weight_of(r);
    for (int c = 0; c < n; c += kLanes) store(hn::Mul(load(dz + c), splat(scale / sum)), dz + c);
    dz[label] -= scale;
  }
  const bool is_right = z[label] == largest && std::find(z, z + label, largest) == z + label;
  return {op.weight_of(r) * (largest - z[label] + std::log(sum)), is_right ? 1.0 : 0.0};
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
