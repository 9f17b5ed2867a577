#include "cpu/plain_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <new>
#include <numeric>

namespace ddp {
namespace {

float dot(const float* a, const float* b, int n) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < n; ++i) sum += a[i] * b[i];
  return sum;
}

void add_scaled(float* sum, float scale, const float* x, int n) {
  for (int i = 0; i < n; ++i) sum[i] += scale * x[i];
}

void zero(Matrix m) { std::fill_n(m.data, m.size(), 0.0F); }

// log(sum(exp(z))), with the largest z taken out first so that exp cannot overflow.
double log_sum_exp(const float* z, int n) {
  const float largest = *std::max_element(z, z + n);
  double sum = 0;
  for (int i = 0; i < n; ++i) sum += std::exp(z[i] - largest);
  return largest + std::log(sum);
}

// One row's loss. Unless dz is null, it becomes the gradient times `scale`; it may be z.
double loss_of_row(Criterion criterion, const float* z, int classes, int label, float scale,
                   float* dz) {
  const bool mse = criterion.kind == Criterion::mse;
  const double normaliser = mse ? 0 : log_sum_exp(z, classes);
  double loss = 0;
  for (int c = 0; c < classes; ++c) {
    const double target = criterion.target(c == label, classes);
    const double error = z[c] - target;
    loss += mse ? error * error / classes : target * (normaliser - z[c]);
    if (dz == nullptr) continue;
    dz[c] = scale *
            static_cast<float>(mse ? 2 * error / classes : std::exp(z[c] - normaliser) - target);
  }
  return loss;
}

}  // namespace

std::shared_ptr<void> PlainBackend::allocate(std::size_t bytes) {
  constexpr std::align_val_t kAlignment{256};
  return {std::memset(operator new(bytes, kAlignment), 0, bytes),
          [](void* memory) { operator delete(memory, kAlignment); }};
}

std::shared_ptr<const void> PlainBackend::place(std::shared_ptr<const void> host,
                                                std::size_t /*bytes*/) {
  return host;
}

void PlainBackend::upload(void* to, const void* host, std::size_t bytes) {
  std::memcpy(to, host, bytes);
}

void PlainBackend::download(void* host, const void* from, std::size_t bytes) {
  std::memcpy(host, from, bytes);
}

void PlainBackend::gather(const Batch& batch, Matrix x, int32_t* labels) {
  const Samples& samples = batch.samples;
  for (int r = 0; r < batch.rows; ++r) {
    const uint8_t* pixels = pixels_at(samples, position_of(batch, r));
    for (int i = 0; i < x.cols; ++i) x[r][i] = pixels[i] * samples.scale + samples.shift;
    labels[r] = label_at(samples, position_of(batch, r));
  }
}

void PlainBackend::linear_forward(const LinearParams& layer, Matrix x, Matrix y) {
  for (int r = 0; r < y.rows; ++r) {
    for (int o = 0; o < y.cols; ++o) {
      const float sum = dot(x[r], layer.weight[o], x.cols) + layer.bias[0][o];
      y[r][o] = layer.relu && sum < 0 ? 0 : sum;
    }
  }
}

void PlainBackend::linear_backward(const LinearParams& layer, Matrix x, Matrix y, Matrix dy,
                                   Matrix dx, GradientSink sink) {
  // No gradient passes where ReLU gave zero.
  for (int r = 0; layer.relu && r < y.rows; ++r) {
    for (int o = 0; o < y.cols; ++o) dy[r][o] = y[r][o] > 0 ? dy[r][o] : 0;
  }
  // dx = dy weight. It comes first, because the sink may change the weights.
  if (dx.data != nullptr) {
    zero(dx);
    for (int r = 0; r < y.rows; ++r) {
      for (int o = 0; o < y.cols; ++o) add_scaled(dx[r], dy[r][o], layer.weight[o], x.cols);
    }
  }
  // dweight = dy^T x, and dbias = the sum of dy's rows.
  const GradientTarget target(layer, sink);
  if (!target.keep) {
    zero(target.weight);
    zero(target.bias);
  }
  for (int o = 0; o < y.cols; ++o) {
    for (int r = 0; r < y.rows; ++r) {
      add_scaled(target.weight[o], target.scale * dy[r][o], x[r], x.cols);
      target.bias[0][o] += target.scale * dy[r][o];
    }
  }
}

void PlainBackend::dropout(const Dropout& dropout, const Batch& batch, Matrix x) {
  for (int r = 0; r < x.rows; ++r) {
    const DropoutMask mask(dropout, batch, r);
    for (int i = 0; i < x.cols; ++i) x[r][i] *= mask[i];
  }
}

void PlainBackend::loss_backward(Criterion criterion, Matrix logits, const int32_t* labels,
                                 float scale, Matrix dlogits, float* loss) {
  double loss_sum = 0;
  for (int r = 0; r < logits.rows; ++r) {
    loss_sum += loss_of_row(criterion, logits[r], logits.cols, labels[r], scale, dlogits[r]);
  }
  *loss += static_cast<float>(loss_sum);
}

void PlainBackend::score(Criterion criterion, Matrix logits, const int32_t* labels, Score* total) {
  for (int r = 0; r < logits.rows; ++r) {
    const float* z = logits[r];
    total->loss_sum += loss_of_row(criterion, z, logits.cols, labels[r], 0, nullptr);
    if (std::max_element(z, z + logits.cols) - z == labels[r]) total->correct += 1;
  }
}

// Each rank works the norm out for itself, and replicas stay equal only if all get the same bits.
// Exact squares in a fixed order give them on any processor, and still vectorise.
void PlainBackend::clip(float* gradients, std::size_t size, float max_norm) {
  std::array<double, kRowAlignment> sums{};
  for (size_t i = 0; i < size; i += sums.size()) {
    for (size_t j = 0; j < sums.size(); ++j) sums[j] += double{gradients[i + j]} * gradients[i + j];
  }
  const float factor = clip_factor(max_norm, std::accumulate(sums.begin(), sums.end(), 0.0));
  if (factor >= 1) return;
  for (size_t i = 0; i < size; ++i) gradients[i] *= factor;
}

void PlainBackend::update(const UpdateRule& rule, const UpdateArrays& arrays,
                          const StepState* state) {
  // Adam's moments start at zero; dividing by these takes that bias out.
  const double correction1 = 1 - std::pow(rule.beta1, state->step + 1);
  const double correction2 = 1 - std::pow(rule.beta2, state->step + 1);
  for (size_t i = 0; i < arrays.size; ++i) {
    float& w = arrays.weights[i];
    float g = arrays.gradients[i];
    if (rule.kind == UpdateRule::adamw) {
      w *= 1 - state->lr * rule.weight_decay;
    } else {
      g += rule.weight_decay * w;
    }
    if (rule.kind != UpdateRule::sgd) {
      float& m = arrays.first_moment[i];
      float& v = arrays.second_moment[i];
      m = static_cast<float>(rule.beta1 * m + (1 - rule.beta1) * g);
      v = static_cast<float>(rule.beta2 * v + (1 - rule.beta2) * g * g);
      g = static_cast<float>(m / correction1 / (std::sqrt(v / correction2) + rule.eps));
    } else if (rule.momentum != 0) {
      const float velocity = arrays.first_moment[i] = rule.momentum * arrays.first_moment[i] + g;
      g = rule.nesterov ? g + rule.momentum * velocity : velocity;
    }
    w -= state->lr * g;
  }
}

void PlainBackend::advance(const Schedule& schedule, StepState* state, int samples, float* loss) {
  end_step(schedule, state, samples, loss);
}

}  // namespace ddp
