// The kernels that are not matrix products.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

inline void normalise(const uint8_t* pixels, const Samples& samples, float* x) {
  const int features = samples.features;
  const Vec scale = splat(samples.scale);
  const Vec shift = splat(samples.shift);
  int i = 0;
  for (; i + kLanes <= features; i += kLanes)
    store(hn::MulAdd(load(pixels + i), scale, shift), x + i);
  for (; i < features; ++i) x[i] = pixels[i] * samples.scale + samples.shift;
}

// Fetches ahead, and at the end of `rows` the same rows of the next batch.
inline void gather_rows(const Batch& batch, Range rows, Matrix x) {
  constexpr int kAhead = 8;
  const Samples& samples = batch.samples;
  for (int r = rows.begin; r < rows.end; ++r) {
    const int ahead = r + kAhead + (r + kAhead < rows.end ? 0 : batch.rows - rows.size());
    const int64_t next = std::min<int64_t>(position_of(batch, ahead), samples.count - 1);
    prefetch(pixels_at(samples, next), samples.features);
    normalise(pixels_at(samples, position_of(batch, r)), samples, x[r]);
  }
}

inline void gather_labels(const Batch& batch, int32_t* labels) {
  for (int r = 0; r < batch.rows; ++r) labels[r] = label_at(batch.samples, position_of(batch, r));
}

inline void add_bias(const LinearParams& layer, Matrix y) {
  const Vec floor = splat(layer.relu ? 0 : -INFINITY);
  for (int r = 0; r < y.rows; ++r) {
    for (int c = 0; c < y.cols; c += kLanes) {
      const Vec sum = hn::Add(load(y[r] + c), load(layer.bias.data + c));
      store(hn::IfThenElse(hn::Lt(sum, floor), floor, sum), y[r] + c);  // Max would hide a NaN
    }
  }
}

// The sums of the columns from `col` on, one a lane.
HWY_INLINE Vec column_sums(Matrix m, int col) {
  Vec sums = splat(0);
  for (int r = 0; r < m.rows; ++r) sums = hn::Add(sums, load(m[r] + col));
  return sums;
}

// Returns the sum of the rows' losses. dlogits may be logits itself. Each stage runs over a block
// of rows, which lets the processor overlap their long chains of dependent operations.
inline float softmax_cross_entropy(Matrix logits, const int32_t* labels, float scale,
                                   Matrix dlogits) {
  const int classes = logits.cols;
  const auto real = [&](int c)
                        HWY_ATTR { return hn::FirstN(kFloats, std::min(classes - c, kLanes)); };
  double loss = 0;
  // Highway's Max and Exp hide NaN. Zero times a logit is NaN unless the logit is finite.
  Vec poison = splat(0);
  for (int first = 0; first < logits.rows; first += kBlock) {
    const int rows = std::min(kBlock, logits.rows - first);
    float largest[kBlock];
    float sums[kBlock];
    for (int r = 0; r < rows; ++r) {
      const float* z = logits[first + r];
      Vec top = splat(z[0]);
      for (int c = 0; c < classes; c += kLanes) {
        top = hn::Max(top, hn::IfThenElse(real(c), load(z + c), splat(z[0])));
        poison = hn::Add(poison, hn::Mul(load(z + c), splat(0)));
      }
      largest[r] = hn::GetLane(hn::MaxOfLanes(kFloats, top));
      loss += largest[r] - z[labels[first + r]];
    }
    for (int r = 0; r < rows; ++r) {
      Vec sum = splat(0);
      for (int c = 0; c < classes; c += kLanes) {
        const Vec shifted = hn::Sub(load(logits[first + r] + c), splat(largest[r]));
        // Below e^-60 a probability is nothing, and its products would be denormal.
        const auto counts = hn::And(real(c), hn::Gt(shifted, splat(-60)));
        const Vec power = hn::Exp(kFloats, hn::IfThenElseZero(counts, shifted));
        store(hn::IfThenElseZero(counts, power), dlogits[first + r] + c);
        sum = hn::Add(sum, hn::IfThenElseZero(counts, power));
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
      if (product > 1e290) loss += std::log(std::exchange(product, 1));
    }
    loss += std::log(product);
  }
  return static_cast<float>(loss) + sum_of(poison);
}

// The same with smoothed labels. Loss and gradient are linear in the target, so what smoothing
// moves from the label to all classes is a correction to each.
inline float smoothed_cross_entropy(float smoothing, Matrix logits, const int32_t* labels,
                                    float scale, Matrix dlogits) {
  const int classes = logits.cols;
  double above_mean = 0;
  for (int r = 0; r < logits.rows; ++r) {
    Vec sum = splat(0);
    for (int c = 0; c < classes; c += kLanes) sum = hn::Add(sum, load(logits[r] + c));
    above_mean += logits[r][labels[r]] - sum_of(sum) / classes;
  }
  const float loss = softmax_cross_entropy(logits, labels, scale, dlogits);
  const float moved = scale * smoothing;
  for (int r = 0; r < logits.rows; ++r) {
    for (int c = 0; c < classes; ++c) dlogits[r][c] -= moved / classes;
    dlogits[r][labels[r]] += moved;
  }
  return static_cast<float>(loss + smoothing * above_mean);
}

// Equal rows must stay exactly as they are. So beyond two, it is the first plus the mean
// difference.
inline void average_rows(Matrix m, int begin, int end) {
  constexpr int kAhead = 512;
  const Vec each = splat(1.0F / m.rows);
  for (int c = begin; c < end; c += kLanes) {
    const Vec first = m.rows > 2 ? load(m[0] + c) : splat(0);
    Vec differences = splat(0);
    for (int r = 0; r < m.rows; ++r) {
      prefetch_to_write(m[r] + c + kAhead);
      differences = hn::Add(differences, hn::Sub(load(m[r] + c), first));
    }
    for (int r = 0; r < m.rows; ++r) store(hn::MulAdd(each, differences, first), m[r] + c);
  }
}

inline void sgd_update(UpdateRule rule, UpdateArrays arrays, StepState state, size_t begin,
                       size_t end) {
  for (size_t i = begin; i < end; i += kLanes) {
    const Vec w = load(arrays.weights + i);
    Vec g = hn::MulAdd(splat(rule.weight_decay), w, load(arrays.gradients + i));
    if (rule.momentum != 0) {
      const Vec m = flush_tiny(hn::MulAdd(splat(rule.momentum), load(arrays.first_moment + i), g));
      store(m, arrays.first_moment + i);
      g = rule.nesterov ? hn::MulAdd(splat(rule.momentum), m, g) : m;
    }
    store(flush_tiny(hn::NegMulAdd(splat(state.lr), g, w)), arrays.weights + i);
  }
}

inline void adam_update(UpdateRule rule, UpdateArrays arrays, StepState state, size_t begin,
                        size_t end) {
  const auto all = [](double value) HWY_ATTR { return splat(static_cast<float>(value)); };
  const bool decoupled = rule.kind == UpdateRule::adamw;
  const Vec shrink = splat(decoupled ? 1 - state.lr * rule.weight_decay : 1);
  const Vec decay = splat(decoupled ? 0 : rule.weight_decay);
  const Vec step_size = all(state.lr / (1 - std::pow(rule.beta1, state.step + 1)));
  const Vec unbias = all(1 / std::sqrt(1 - std::pow(rule.beta2, state.step + 1)));
  for (size_t i = begin; i < end; i += kLanes) {
    const Vec w = hn::Mul(load(arrays.weights + i), shrink);
    const Vec g = hn::MulAdd(decay, w, load(arrays.gradients + i));
    const Vec m = flush_tiny(hn::MulAdd(all(rule.beta1), load(arrays.first_moment + i),
                                        hn::Mul(all(1 - rule.beta1), g)));
    const Vec v = flush_tiny(hn::MulAdd(all(rule.beta2), load(arrays.second_moment + i),
                                        hn::Mul(hn::Mul(all(1 - rule.beta2), g), g)));
    const Vec direction = hn::Div(m, hn::MulAdd(hn::Sqrt(v), unbias, splat(rule.eps)));
    store(m, arrays.first_moment + i);
    store(v, arrays.second_moment + i);
    store(flush_tiny(hn::NegMulAdd(step_size, direction, w)), arrays.weights + i);
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
