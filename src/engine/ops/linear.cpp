#include "engine/ops/linear.h"

#include <algorithm>

namespace ddp {

void Linear::run(HostLoops& /*on*/) const {
  for (int r = 0; r < y.rows(); ++r) {
    for (int o = 0; o < y.cols(); ++o) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int i = 0; i < x.cols(); ++i) sum += x[r][i] * weight[o][i];
      finish(r, o, sum);
    }
  }
}

void LinearBackward::run(HostLoops& /*on*/) const {
  const auto dz = [&](int r, int o) { return !relu_y || relu_y[r][o] > 0 ? dy[r][o] : 0; };
  const auto add = [&](float* sum, float factor, const float* row) {
    for (int i = 0; i < x.cols(); ++i) sum[i] += factor * row[i];
  };
  // dx = dz weight. It comes first, because fused SGD changes the weights.
  for (int r = 0; dx && r < dy.rows(); ++r) {
    std::fill_n(dx[r], x.cols(), 0.0F);
    for (int o = 0; o < dy.cols(); ++o) add(dx[r], dz(r, o), weight[o]);
  }
  for (int r = 0; has_gelu && r < x.rows(); ++r) {
    for (int i = 0; i < x.cols(); ++i) through_gelu(r, i);
  }
  // dweight = dz^T x, and dbias = the sum of dz's rows.
  for (int o = 0; dweight && o < dy.cols(); ++o) {
    if (!dweight.accumulate) std::fill_n(dweight[o], x.cols(), 0.0F);
    double sum = 0;
    for (int r = 0; r < dy.rows(); ++r) {
      add(dweight[o], gradient_scale() * dz(r, o), x[r]);
      sum += dz(r, o);
    }
    if (dbias) dbias.put(0, o, gradient_scale() * sum);
  }
}

}  // namespace ddp
