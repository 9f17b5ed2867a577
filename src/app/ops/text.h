// From a text's samples to tokens, and from tokens to those that are masked.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// Unpacks the micro-batch's samples. Each is these numbers, its padded ids, and as many labels.
struct GatherText {
  enum Field { kLength, kFirstSegment, kIsSwapped, kMaskedInGlobalBatch, kFields };

  MicroBatch batch{};
  Tensor ids, is_attended, segments, labels;  // (count, tokens)
  Tensor lengths, is_swapped;                 // (count, 1)
  Tensor weights;  // (count, 1): makes a mean over samples one over masked tokens. 1 in evaluation

  void declare(Signature& op) {
    op.reads(batch).writes(ids, is_attended, segments, labels, lengths, is_swapped, weights);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(ids.rows(), ids.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    const int tokens = ids.cols();
    const auto* sample = reinterpret_cast<const int32_t*>(batch.input(n));
    for (int t = lanes.first; t < tokens; t += lanes.count) {
      ids.as<int32_t>()[n * tokens + t] = sample[kFields + t];
      labels.as<int32_t>()[n * tokens + t] = sample[kFields + tokens + t];
      is_attended.as<int32_t>()[n * tokens + t] = t < sample[kLength] ? 1 : 0;
      segments.as<int32_t>()[n * tokens + t] =
          t >= sample[kFirstSegment] && t < sample[kLength] ? 1 : 0;
    }
    if (lanes.first != 0) return;
    lengths.as<int32_t>()[n] = sample[kLength];
    is_swapped.as<int32_t>()[n] = sample[kIsSwapped];
    const int masked = sample[kMaskedInGlobalBatch];
    weights[n][0] = masked == 0 ? 1 : static_cast<float>(batch.global_size) / masked;
  }
};

// Gives the first token, which is never masked, and each token that has a label one of a fixed
// number of slots. -1 stands for none.
struct ListMasked {
  Tensor labels;       // (count, tokens)
  Tensor slot_of;      // (count, tokens)
  Tensor token_of;     // (count, 1 + slots)
  Tensor slot_labels;  // (count, slots, 1), without the first token

  void declare(Signature& op) { op.reads(labels).writes(slot_of, token_of, slot_labels); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(labels.rows(), labels.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    if (lanes.first != 0) return;
    const int slots = token_of.cols();
    const auto fill = [&](int slot, int token, int label) {
      token_of.as<int32_t>()[n * slots + slot] = token;
      if (slot > 0) slot_labels.as<int32_t>()[n * (slots - 1) + slot - 1] = label;
    };
    int slot = 0;
    for (int t = 0; t < labels.cols(); ++t) {
      const int label = labels.as<int32_t>()[n * labels.cols() + t];
      const bool has_slot = t == 0 || label >= 0;
      slot_of.as<int32_t>()[n * labels.cols() + t] = has_slot ? slot : -1;
      if (!has_slot) continue;
      fill(slot, t, label);
      ++slot;
    }
    for (; slot < slots; ++slot) fill(slot, -1, -1);
  }
};

// In an evaluation: counts the rows that have a label.
struct CountLabels {
  MicroBatch batch{};
  int score;
  Tensor labels;  // (..., 1)

  void declare(Signature& op) { op.reads(batch, labels); }
  template <class Loops>
  void run(Loops& on) const {
    on.total(labels, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    return {labels.as<int32_t>()[r] >= 0 && lanes.first == 0 ? 1.0 : 0.0};
  }
  DDP_ANYWHERE void finish(Sums sums) const { batch.scores[score] += sums; }
};

}  // namespace ddp
