// What evaluation, verification and saving leave to the device, so that the host seldom waits.
#pragma once

#include "engine/ops/loss.h"
#include "engine/ops/update.h"

namespace ddp {

// Adds a checksum of the values' bits to `sums`. No change of one value leaves it as it is. Its
// terms are whole numbers, whose sum has no rounding, so every device gets the same.
struct Checksum {
  Tensor values;
  Sums* sums;

  void declare(Signature& op) { op.reads(values); }
  template <class Loops>
  void run(Loops& on) const {
    on.total(values, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    const uint32_t* words = values.as<uint32_t>() + std::ptrdiff_t{r} * kParameterBlock;
    uint32_t low = 0;
    uint32_t high = 0;
    for (int c = lanes.first; c < kParameterBlock; c += lanes.count) {
      // Which NaN a sum of two gives depends on their order, which may differ between ranks.
      const uint32_t bits =
          static_cast<int32_t>(words[c] & 0x7fffffffU) > 0x7f800000 ? ~0U : words[c];
      const uint32_t hash =
          (bits ^ bits >> 16) * ((r * uint32_t{kParameterBlock} + c) * 0x9e3779b2U + 1);
      low += hash & 0xffff;
      high += hash >> 16;
    }
    return {static_cast<double>(low), static_cast<double>(high)};
  }
  DDP_ANYWHERE void finish(Sums own) const { *sums += own; }
};

// Adds the number of NaNs and infinities to the first of `sums`.
struct CountNotFinite {
  Tensor values;
  Sums* sums;

  void declare(Signature& op) { op.reads(values); }
  template <class Loops>
  void run(Loops& on) const {
    on.total(values, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    constexpr uint32_t kExponent = 0x7f800000;
    const uint32_t* words = values.as<uint32_t>() + std::ptrdiff_t{r} * kParameterBlock;
    int count = 0;
    for (int c = lanes.first; c < kParameterBlock; c += lanes.count)
      count += (words[c] & kExponent) == kExponent ? 1 : 0;
    return {static_cast<double>(count), 0};
  }
  DDP_ANYWHERE void finish(Sums own) const { *sums += own; }
};

// Copies a micro-batch's samples as they are stored.
struct CopySamples {
  MicroBatch batch;
  uint8_t* inputs;
  int32_t* labels;

  void declare(Signature& /*op*/) {}
  template <class Loops>
  void run(Loops& on) const {
    on.rows(batch.size, batch.samples.features, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    const int features = batch.samples.features;
    const uint8_t* from = batch.input(n);
    for (int i = lanes.first; i < features; i += lanes.count)
      inputs[int64_t{n} * features + i] = from[i];
    if (lanes.first == 0 && batch.samples.labels != nullptr) labels[n] = batch.label(n);
  }
};

// Notes for each sample whether its answer is right. The first of the largest logits is the answer.
struct MarkAnswers {
  MicroBatch batch;
  Tensor logits;
  int32_t* marks;  // by position: 1 + the label, which is negated if the answer is wrong

  void declare(Signature& op) { op.reads(logits); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(logits.rows(), logits.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    const int label = batch.label(n);
    const bool is_right = lanes.sum(count_ahead(logits, n, label, lanes)) == 0;
    if (lanes.first == 0) marks[batch.position(n)] = is_right ? 1 + label : -1 - label;
  }
};

// Ends a micro-batch of an evaluation: moves its scores into the totals, and the position on.
struct AdvanceEvaluation {
  StepState* state;
  int samples;
  Sums *scores, *totals;
  int count;  // of each of those
  bool is_reproducible;

  void declare(Signature& /*op*/) {}
  template <class Loops>
  void run(Loops& on) const {
    on.elements(Tensor(scores, {1}), *this);
  }

  DDP_ANYWHERE void element(int /*r*/, int /*c*/) const {
    state->position += samples;
    for (int i = 0; i < count; ++i) {
      // Multiples of one power of two add up without rounding, and so in any order.
      if (is_reproducible) scores[i].first = std::round(scores[i].first * 0x1p24) / 0x1p24;
      totals[i] += scores[i];
      scores[i] = {};
    }
  }
};

using CheckOps = std::tuple<Checksum, CountNotFinite, CopySamples, MarkAnswers, AdvanceEvaluation>;

}  // namespace ddp
