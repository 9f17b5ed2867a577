#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// PyTorch's CrossEntropyLoss, or its MSELoss against the one-hot label.
struct Criterion {
  enum Kind { cross_entropy, mse };
  Kind kind = cross_entropy;
  float smoothing = 0;  // the part of the label that is spread over all classes
};

// One term of the loss: the sum over the rows, times `weight`. Training adds it to `total` and gets
// its gradient. An evaluation leaves both out, and adds to the micro-batch's scores.
struct Loss {
  MicroBatch batch{};
  Criterion criterion{};
  float weight = 1;
  Tensor logits;  // (..., classes)
  // One for each row or for each sample, where a negative one leaves its row out. Or in floats,
  // each class's probability.
  Tensor labels;
  Tensor total{};  // the whole loss comes first, and if this term is logged, that comes last
  Tensor dlogits{};
  int score = 0;            // its index among an evaluation's scores
  Tensor sample_weights{};  // (count, 1), optional

  void declare(Signature& op) {
    op.reads(batch, logits, labels, sample_weights)
        .updates(total)
        .writes(dlogits)
        .takes(Signature::kAnyType);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.total(logits, *this);
  }

  DDP_ANYWHERE int label_of(int r) const {
    return labels.as<int32_t>()[labels.area() * labels.cols() == 1 ? r / logits.area() : r];
  }
  DDP_ANYWHERE float weight_of(int r) const {
    return sample_weights ? sample_weights[r / logits.area()][0] : 1;
  }

  DDP_ANYWHERE float smoothed(bool is_label) const {
    return criterion.smoothing / logits.cols() + (is_label ? 1 - criterion.smoothing : 0);
  }

  // Class c's probability in a row that has that label, which is -1 where the labels are soft.
  DDP_ANYWHERE float target_of(int r, int c, int label) const {
    return labels.type == Tensor::f32 ? labels[r][c] : smoothed(c == label);
  }

  // Returns the part of the loss that lies in this lane's columns, and whether the answer is right.
  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    const auto z = [&](int c) { return logits.at(r, c); };
    const int classes = logits.cols();
    const bool is_soft = labels.type == Tensor::f32;
    const int label = is_soft ? -1 : label_of(r);
    if (!is_soft && label < 0) {
      for (int c = lanes.first; dlogits && c < classes; c += lanes.count) dlogits.set(r, c, 0);
      return {};
    }
    const bool mse = criterion.kind == Criterion::mse;

    // The softmax is exp(z - largest) / sum. Taking out the largest keeps exp from overflowing.
    float own_largest = -INFINITY;
    int answer = 0;  // the first of the largest, as PyTorch's argmax has it
    for (int c = lanes.first; c < classes; c += lanes.count) {
      answer = z(c) > own_largest ? c : answer;
      own_largest = z(c) > own_largest ? z(c) : own_largest;
    }
    const float largest = lanes.max(own_largest);
    const bool is_right = lanes.max(own_largest == largest ? -answer : -INFINITY) == -label;
    float sum = 0;
    for (int c = lanes.first; !mse && c < classes; c += lanes.count) sum += expf(z(c) - largest);
    sum = lanes.sum(sum);

    const float log_sum = mse ? 0 : logf(sum);
    float loss = 0;
    for (int c = lanes.first; c < classes; c += lanes.count) {
      const float target = target_of(r, c, label);
      const float error = z(c) - target;
      loss += mse ? error * error / classes : target * (largest - z(c) + log_sum);
      if (!dlogits) continue;
      const float gradient = mse ? 2 * error / classes : expf(z(c) - largest) / sum - target;
      dlogits.set(r, c, batch.scale * weight * weight_of(r) * gradient);
    }
    return {weight_of(r) * loss, is_right && lanes.first == 0 ? 1.0 : 0.0};
  }

  DDP_ANYWHERE void finish(Sums sums) const {
    if (!total) {
      batch.scores[score] += {weight * sums.first, weight * sums.second};
      return;
    }
    const auto term = static_cast<float>(weight * sums.first);
    total[0][0] += term;
    if (total.cols() > 1) total[0][total.cols() - 1] += term;
  }
};

// How many of this lane's logits in row r rank before the label's. The first wins a tie.
template <class Lanes>
DDP_ANYWHERE float count_ahead(const Tensor& logits, int r, int label, Lanes lanes) {
  const float* z = logits[r];
  float ahead = 0;
  for (int c = lanes.first; c < logits.cols(); c += lanes.count)
    ahead += z[c] > z[label] || (z[c] == z[label] && c < label) ? 1 : 0;
  return ahead;
}

// In an evaluation: counts the samples whose label is among the k largest logits.
struct TopK {
  MicroBatch batch{};
  int k;
  int score;
  Tensor logits, labels;

  void declare(Signature& op) { op.reads(batch, logits, labels); }
  template <class Loops>
  void run(Loops& on) const {
    on.total(logits, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    const float ahead = count_ahead(logits, r, labels.as<int32_t>()[r], lanes);
    return {0, lanes.sum(ahead) < k && lanes.first == 0 ? 1.0 : 0.0};
  }
  DDP_ANYWHERE void finish(Sums sums) const { batch.scores[score] += sums; }
};

// The softmax of each row, as labels for another's logits.
struct SoftLabels {
  Tensor logits, labels;

  void declare(Signature& op) { op.reads(logits).writes(labels).takes(Signature::kAnyToFp32); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(logits.rows(), logits.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    float largest = -INFINITY;
    for (int c = lanes.first; c < logits.cols(); c += lanes.count)
      largest = fmaxf(largest, logits.at(r, c));
    largest = lanes.max(largest);
    float sum = 0;
    const auto power = [&](int c) { return expf(logits.at(r, c) - largest); };
    for (int c = lanes.first; c < logits.cols(); c += lanes.count) sum += power(c);
    sum = lanes.sum(sum);
    for (int c = lanes.first; c < logits.cols(); c += lanes.count) labels.set(r, c, power(c) / sum);
  }
};

using LossOps = std::tuple<Loss, TopK, SoftLabels>;

}  // namespace ddp
