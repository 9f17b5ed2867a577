// Normal first weights, with the bits of Init::draw().

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

// Highway's logarithm and cosine may differ from the C library's in their last bits. For the few
// values whose float those bits could change, the plain form decides.
inline void draw_normal_row(const DrawWeights& op, int r) {
  constexpr int kRun = 64;
  constexpr double kError = 1e-13;  // a hundred times what both libraries may be out by
  const hn::ScalableTag<double> doubles;
  const int64_t start = op.index_of(r, 0);
  const int64_t step = op.index_of(r, 1) - start;
  for (int first = 0; first < op.weights.cols(); first += kRun) {
    HWY_ALIGN double radii[kRun];
    HWY_ALIGN double cosines[kRun];
    for (int k = 0; k < kRun; ++k) {
      const uint64_t i = start + (first + k) * step;
      radii[k] = 1.0 - op.random.uniform(2 * i);
      cosines[k] = 2 * M_PI * op.random.uniform(2 * i + 1);
    }
    for (size_t k = 0; k < kRun; k += hn::Lanes(doubles)) {
      const auto logarithm = hn::Log(doubles, hn::Load(doubles, radii + k));
      hn::Store(hn::Sqrt(hn::Mul(logarithm, hn::Set(doubles, -2))), doubles, radii + k);
      hn::Store(hn::Cos(doubles, hn::Load(doubles, cosines + k)), doubles, cosines + k);
    }
    for (int k = 0; k < std::min(kRun, op.weights.cols() - first); ++k) {
      const double value = op.init.size * radii[k] * cosines[k];
      const double margin = op.init.size * (radii[k] + 1) * kError;
      op.weights[r][first + k] = static_cast<float>(value);
      if (static_cast<float>(value - margin) != static_cast<float>(value + margin))
        op.element(r, first + k);
    }
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
