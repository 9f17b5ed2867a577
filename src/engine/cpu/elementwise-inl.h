// The kernels that are not matrix products.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// Prefetches later samples meanwhile. Near the end of `rows`, those are the next micro-batch's.
inline void gather_rows(const MicroBatch& batch, Range rows, Tensor x) {
  constexpr int kAhead = 8;
  const Samples& samples = batch.samples;
  const auto [scale, shift] = *samples.affine;
  for (int r = rows.begin; r < rows.end; ++r) {
    const int ahead = r + kAhead + (r + kAhead < rows.end ? 0 : batch.size - rows.size());
    prefetch(samples.input_at(std::min<int64_t>(batch.position(ahead), samples.count - 1)),
             x.cols());
    const uint8_t* pixels = batch.input(r);
    int i = 0;
    for (; i + kLanes <= x.cols(); i += kLanes) {
      store(hn::MulAdd(load(pixels + i), splat(scale), splat(shift)), x[r] + i);
    }
    for (; i < x.cols(); ++i) x[r][i] = pixels[i] * scale + shift;
  }
}

inline void gather_labels(const Gather& op) {
  for (int n = 0; n < op.batch.size; ++n) op.labels.as<int32_t>()[n] = op.batch.label(n);
}

// The sums of the columns from `col` on, one a lane.
HWY_INLINE Vec column_sums(Tensor m, int col) {
  Vec sums = splat(0);
  for (int r = 0; r < m.count(); ++r) sums = hn::Add(sums, load(m[r] + col));
  return sums;
}

// Returns the sum of the rows' losses. Each stage runs over a block of rows, which lets the
// processor overlap their long chains of dependent operations.
inline float softmax_cross_entropy(Tensor logits, const int32_t* labels, float scale,
                                   Tensor dlogits) {
  const int classes = logits.cols();
  const auto is_class = [&](int c)
                            HWY_ATTR { return hn::FirstN(kFloats, std::min(classes - c, kLanes)); };
  double loss = 0;
  // Highway's Max and Exp hide NaN. Zero times a logit is NaN unless the logit is finite.
  Vec nan_if_not_finite = splat(0);
  for (int first = 0; first < logits.count(); first += kBlock) {
    const int rows = std::min(kBlock, logits.count() - first);
    float largest[kBlock];
    float sums[kBlock];
    for (int r = 0; r < rows; ++r) {
      const float* z = logits[first + r];
      Vec top = splat(z[0]);
      for (int c = 0; c < classes; c += kLanes) {
        top = hn::Max(top, hn::IfThenElse(is_class(c), load(z + c), splat(z[0])));
        nan_if_not_finite = hn::Add(nan_if_not_finite, hn::Mul(load(z + c), splat(0)));
      }
      largest[r] = hn::GetLane(hn::MaxOfLanes(kFloats, top));
      loss += largest[r] - z[labels[first + r]];
    }
    for (int r = 0; r < rows; ++r) {
      Vec sum = splat(0);
      for (int c = 0; c < classes; c += kLanes) {
        const Vec shifted = hn::Sub(load(logits[first + r] + c), splat(largest[r]));
        // Below e^-60 a probability is negligible, and its products would be denormal.
        const auto is_significant = hn::And(is_class(c), hn::Gt(shifted, splat(-60)));
        const Vec power = hn::Exp(kFloats, hn::IfThenElseZero(is_significant, shifted));
        store(hn::IfThenElseZero(is_significant, power), dlogits[first + r] + c);
        sum = hn::Add(sum, hn::IfThenElseZero(is_significant, power));
      }
      sums[r] = sum_of(sum);
    }
    double product = 1;  // of sums from 1 to `classes`, so that few logarithms are needed
    for (int r = 0; r < rows; ++r) {
      float* dz = dlogits[first + r];
      for (int c = 0; c < classes; c += kLanes) {
        store(hn::Mul(load(dz + c), splat(scale / sums[r])), dz + c);
      }
      dz[labels[first + r]] -= scale;
      product *= sums[r];
      if (product > 1e290) {
        loss += std::log(product);
        product = 1;
      }
    }
    loss += std::log(product);
  }
  return static_cast<float>(loss) + sum_of(nan_if_not_finite);
}

// The same with smoothed labels. Loss and gradient are linear in the target, so what smoothing
// moves from the label to all classes is a correction to each.
inline float smoothed_cross_entropy(float smoothing, Tensor logits, const int32_t* labels,
                                    float scale, Tensor dlogits) {
  const int classes = logits.cols();
  double label_minus_mean = 0;
  for (int r = 0; r < logits.count(); ++r) {
    Vec sum = splat(0);
    for (int c = 0; c < classes; c += kLanes) sum = hn::Add(sum, load(logits[r] + c));
    label_minus_mean += logits[r][labels[r]] - sum_of(sum) / classes;
  }
  const float loss = softmax_cross_entropy(logits, labels, scale, dlogits);
  const float moved = scale * smoothing;
  for (int r = 0; r < logits.count(); ++r) {
    for (int c = 0; c < classes; ++c) dlogits[r][c] -= moved / classes;
    dlogits[r][labels[r]] += moved;
  }
  return static_cast<float>(loss + smoothing * label_minus_mean);
}

// Replaces each row by the mean of all. Equal rows must stay exactly as they are, so with more than
// two rows the mean is taken as the first row plus the mean difference from it.
inline void average_rows(Tensor m, int begin, int end) {
  constexpr int kAhead = 512;
  const Vec each = splat(1.0F / m.count());
  for (int c = begin; c < end; c += kLanes) {
    const Vec first = m.count() > 2 ? load(m[0] + c) : splat(0);
    Vec differences = splat(0);
    for (int r = 0; r < m.count(); ++r) {
      prefetch_to_write(m[r] + c + kAhead);
      differences = hn::Add(differences, hn::Sub(load(m[r] + c), first));
    }
    for (int r = 0; r < m.count(); ++r) store(hn::MulAdd(each, differences, first), m[r] + c);
  }
}

// An average has the same bits whether it moves in the update or by itself.
HWY_INLINE void move_average(float* average, Vec values, float rate) {
  store(hn::MulAdd(splat(rate), hn::Sub(values, load(average)), load(average)), average);
}

HWY_INLINE void store_weights(const Update& op, int r, int c, Vec weights) {
  store(weights, op.weights[r] + c);
  if (op.average) move_average(op.average[r] + c, weights, op.average_rate);
}

// Both take the blocks [begin, end) of the arrays.
inline void sgd_update(Update op, int begin, int end) {
  const UpdateRule& rule = op.rule;
  const Vec lr = splat(op.state->lr);
  const Vec clip = splat(op.clip_factor());
  for (int r = begin; r < end; ++r) {
    const Vec decay = splat(op.decay(r));
    for (int c = 0; c < kParameterBlock; c += kLanes) {
      const Vec w = load(op.weights[r] + c);
      Vec g = hn::MulAdd(decay, w, hn::Mul(clip, load(op.gradients[r] + c)));
      if (rule.momentum != 0) {
        const Vec m = flush_tiny(hn::MulAdd(splat(rule.momentum), load(op.first_moment[r] + c), g));
        store(m, op.first_moment[r] + c);
        g = rule.nesterov ? hn::MulAdd(splat(rule.momentum), m, g) : m;
      }
      store_weights(op, r, c, flush_tiny(hn::NegMulAdd(lr, g, w)));
    }
  }
}

inline void adam_update(Update op, int begin, int end) {
  const UpdateRule& rule = op.rule;
  const StepState state = *op.state;
  const auto splat_double = [](double value) HWY_ATTR { return splat(static_cast<float>(value)); };
  const Vec clip = splat(op.clip_factor());
  const bool decoupled = rule.kind == UpdateRule::adamw;
  const Vec step_size = splat_double(state.lr / (1 - std::pow(rule.beta1, state.step + 1)));
  const Vec unbias = splat_double(1 / std::sqrt(1 - std::pow(rule.beta2, state.step + 1)));
  for (int r = begin; r < end; ++r) {
    const Vec shrink = splat(decoupled ? 1 - state.lr * op.decay(r) : 1);
    const Vec decay = splat(decoupled ? 0 : op.decay(r));
    for (int c = 0; c < kParameterBlock; c += kLanes) {
      const Vec w = hn::Mul(load(op.weights[r] + c), shrink);
      const Vec g = hn::MulAdd(decay, w, hn::Mul(clip, load(op.gradients[r] + c)));
      const Vec m = flush_tiny(hn::MulAdd(splat_double(rule.beta1), load(op.first_moment[r] + c),
                                          hn::Mul(splat_double(1 - rule.beta1), g)));
      const Vec v = flush_tiny(hn::MulAdd(splat_double(rule.beta2), load(op.second_moment[r] + c),
                                          hn::Mul(hn::Mul(splat_double(1 - rule.beta2), g), g)));
      const Vec direction = hn::Div(m, hn::MulAdd(hn::Sqrt(v), unbias, splat(rule.eps)));
      store(m, op.first_moment[r] + c);
      store(v, op.second_moment[r] + c);
      store_weights(op, r, c, flush_tiny(hn::NegMulAdd(step_size, direction, w)));
    }
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
