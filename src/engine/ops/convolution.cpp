#include "engine/ops/convolution.h"

#include <algorithm>

namespace ddp {

void Conv::run(HostLoops& /*on*/) const {
  for (int r = 0; r < y.rows(); ++r) {
    for (int o = 0; o < y.cols(); ++o) y[r][o] = bias ? bias[0][o] : 0;
    Pixel(y, r).for_each_tap(window, x, [&](int from, int tap) {
      for (int o = 0; o < y.cols(); ++o) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int c = 0; c < x.cols(); ++c) sum += weight.pixel(o, 0, tap)[c] * x[from][c];
        y[r][o] += sum;
      }
    });
  }
}

void ConvBackward::run(HostLoops& /*on*/) const {
  const auto add = [&](float* sum, float factor, const float* row) {
    for (int c = 0; c < x.cols(); ++c) sum[c] += factor * row[c];
  };
  if (dx) std::fill_n(dx[0], dx.size(), 0.0F);
  if (!dweight.accumulate) std::fill_n(dweight[0], dweight.size(), 0.0F);
  for (int r = 0; r < dy.rows(); ++r) {
    Pixel(dy, r).for_each_tap(window, x, [&](int from, int tap) {
      for (int o = 0; o < dy.cols(); ++o) {
        if (dweight) add(dweight.pixel(o, 0, tap), dy[r][o], x[from]);
        if (dx) add(dx[from], dy[r][o], weight.pixel(o, 0, tap));
      }
    });
  }
  for (int o = 0; dbias && o < dy.cols(); ++o) {
    double sum = 0;
    for (int r = 0; r < dy.rows(); ++r) sum += dy[r][o];
    dbias.put(0, o, sum);
  }
}

}  // namespace ddp
