// Attention for one head of one sample. The queries go in tiles, whose scores stay in the L2
// cache from their product through the softmax to the next product. Padding costs nothing: the keys
// end where it starts.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

constexpr int kScoresInATile = 48 << 10;

constexpr int queries_in_a_tile(int tokens) {
  return even_part(tokens, std::max(kScoresInATile / row_stride(tokens), 4 * kStrip), kStrip);
}

// The size of a tile of scores, and of another for their gradient.
constexpr int floats_for_attention(int tokens) {
  return 2 * queries_in_a_tile(tokens) * row_stride(tokens);
}

class HeadAttention {
 public:
  // `memory` is for a packed block, and then for the tiles.
  HeadAttention(int heads, const AttentionMask& mask, const Qkv& x, int cols, int number,
                float* memory)
      : mask_(mask),
        sample_(number / heads),
        head_(number % heads),
        size_(cols / heads),
        tokens_(mask.tokens_of(x.q)),
        rows_{mask.first_row(sample_, tokens_),
              mask.first_row(sample_, tokens_) + mask.rows(sample_, tokens_)},
        keys_{0, mask.keys(sample_, tokens_)},
        x_(of_head(x)),
        packed_(memory) {}

  void forward(const Tensor& y) const {
    for_each_tile_of_queries([&](Range queries) HWY_ATTR {
      const Tensor p = scores(0, rows_of(x_.q, queries), x_.k, scale());
      for (int r = 0; r < queries.size(); ++r) {
        const float sum = exponentiate(p[r], queries.begin + r);
        rescale(p[r], 1 / sum);
        drop(p[r], queries.begin + r);
      }
      multiply({{p}, {rows_of(x_.v, keys_)}, rows_of(of_head(y), queries)}, packed_);
    });
  }

  void backward(const Tensor& all_dy, const Qkv& all_dx) const {
    const Qkv dx = of_head(all_dx);
    for_each_tile_of_queries([&](Range queries) HWY_ATTR {
      const Tensor q = rows_of(x_.q, queries);
      const Tensor dy = rows_of(of_head(all_dy), queries);
      const Tensor p = scores(0, q, x_.k, scale());
      const Tensor ds = scores(1, dy, x_.v, 1);
      for (int r = 0; r < queries.size(); ++r) {
        drop(ds[r], queries.begin + r);
        softmax_backward(p[r], ds[r], queries.begin + r);
        drop(p[r], queries.begin + r);
      }
      const bool keep = queries.begin > 0;
      multiply({.a = transposed(p), .b = {dy}, .c = rows_of(dx.v, keys_), .keep = keep}, packed_);
      multiply(
          {.a = {ds}, .b = {rows_of(x_.k, keys_)}, .c = rows_of(dx.q, queries), .scale = scale()},
          packed_);
      multiply({.a = transposed(ds),
                .b = {q},
                .c = rows_of(dx.k, keys_),
                .scale = scale(),
                .keep = keep},
               packed_);
    });
    for (int r = keys_.end; r < rows_.size(); ++r) {
      for (const Tensor& gradient : {dx.k, dx.v}) std::fill_n(gradient[r], size_, 0.0F);
    }
  }

 private:
  float scale() const { return 1 / std::sqrt(static_cast<float>(size_)); }
  Tensor of_head(const Tensor& all) const {
    return rows_of(all, rows_).columns(head_ * size_, size_);
  }
  Qkv of_head(const Qkv& all) const {
    const Qkv head = all.head(head_, size_);
    return {rows_of(head.q, rows_), rows_of(head.k, rows_), rows_of(head.v, rows_)};
  }

  template <class Visit>
  void for_each_tile_of_queries(const Visit& visit) const {
    const int step = queries_in_a_tile(tokens_);
    for (int first = 0; first < rows_.size(); first += step)
      visit(Range{first, std::min(first + step, rows_.size())});
  }

  // Fills that tile with scale a b^T, and zeros to the end of its last vector.
  Tensor scores(int tile, const Tensor& a, const Tensor& b, float scale) const {
    const Tensor c = matrix_at(packed_ + kPacked + tile * floats_for_attention(tokens_) / 2,
                               a.rows(), keys_.end, row_stride(tokens_));
    multiply(
        {.a = {a}, .b = transposed(rows_of(b, keys_)), .c = c, .scale = scale, .is_padded = true},
        packed_);
    return c;
  }

  // Replaces each score s that the query sees by exp(s - the largest), and the others by zeros.
  // Returns their sum.
  float exponentiate(float* s, int query) const {
    const int keys = mask_.seen(keys_.end, query + 1);
    std::fill(s + vectors_in(keys) * kLanes, s + vectors_in(keys_.end) * kLanes, 0.0F);
    std::fill(s + keys, s + vectors_in(keys) * kLanes, s[0]);
    Vec largest = splat(s[0]);
    for (int c = 0; c < keys; c += kLanes) largest = hn::Max(largest, load(s + c));
    largest = hn::MaxOfLanes(kFloats, largest);
    Vec sum = splat(0);
    for (int c = 0; c < keys; c += kLanes) {
      const Vec power = before(keys, c, exponential(hn::Sub(load(s + c), largest)));
      store(power, s + c);
      sum = hn::Add(sum, power);
    }
    return sum_of(sum);
  }

  void rescale(float* row, float factor) const {
    for (int c = 0, keys = keys_.end; c < keys; c += kLanes)
      store(hn::Mul(load(row + c), splat(factor)), row + c);
  }

  // Scores become probabilities, and the gradient of those becomes that of the scores.
  void softmax_backward(float* p, float* gradient, int query) const {
    const int keys = keys_.end;
    const float factor = 1 / exponentiate(p, query);
    Vec expected_gradient = splat(0);
    for (int c = 0; c < keys; c += kLanes)
      expected_gradient = hn::MulAdd(load(p + c), load(gradient + c), expected_gradient);
    expected_gradient = splat(sum_of(expected_gradient) * factor);
    for (int c = 0; c < keys; c += kLanes) {
      const Vec probability = hn::Mul(load(p + c), splat(factor));
      store(probability, p + c);
      store(hn::Mul(probability, hn::Sub(load(gradient + c), expected_gradient)), gradient + c);
    }
  }

  void drop(float* row, int query) const {
    if (mask_.dropout == 0) return;
    const AttentionMask mask = mask_;
    const uint32_t draw = mask.draw(sample_, head_ * tokens_ + query);
    const int end = vectors_in(keys_.end) * kLanes;
#pragma omp simd
    for (int c = 0; c < end; ++c) row[c] *= mask.kept(draw, c);
  }

  const AttentionMask& mask_;
  int sample_, head_, size_, tokens_;
  Range rows_, keys_;
  Qkv x_;
  float* packed_;
};

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
