// From a text's samples to tokens, and from tokens to those that are masked.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// Unpacks the micro-batch's samples. Each is these numbers, its padded ids, and as many labels.
struct GatherText {
  enum Field { kLength, kFirstSegment, kIsSwapped, kMasked, kMaskedInGlobalBatch, kFields };

  MicroBatch batch{};
  Tensor ids, is_attended, segments, labels;  // (count, tokens)
  Tensor lengths, is_swapped;                 // (count, 1)

  DDP_ANYWHERE static const int32_t* sample_at(const MicroBatch& batch, int n) {
    return reinterpret_cast<const int32_t*>(batch.input(n));
  }

  void declare(Signature& op) {
    op.reads(batch).writes(ids, is_attended, segments, labels, lengths, is_swapped);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(ids.rows(), ids.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    const int tokens = ids.cols();
    const int32_t* sample = sample_at(batch, n);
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
  }
};

// Selects the packed rows that reach a loss: first each sample's first token, which is never
// masked, and then the masked ones. nn/packing.h says what the maps are.
struct ListMasked {
  MicroBatch batch{};
  int tokens;
  Tensor offsets;
  Tensor slot_of;
  Tensor row_of, origins;
  Tensor labels;   // of the masked ones, and -1 in surplus rows
  Tensor weights;  // of the same: they make a mean over samples one over masked tokens. 1 in
                   // evaluation

  void declare(Signature& op) {
    op.reads(batch, offsets).writes(slot_of, row_of, origins, labels, weights);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(slot_of.rows() > row_of.rows() ? slot_of : row_of, *this);
    on.rows(offsets.rows(), tokens, *this);
  }

  DDP_ANYWHERE void element(int r, int /*c*/) const {
    if (r < slot_of.rows()) slot_of.as<int32_t>()[r] = -1;
    if (r < row_of.rows()) row_of.as<int32_t>()[r] = origins.as<int32_t>()[r] = -1;
    if (r >= labels.rows()) return;
    labels.as<int32_t>()[r] = -1;
    const int masked = GatherText::sample_at(batch, 0)[GatherText::kMaskedInGlobalBatch];
    weights[r][0] = masked == 0 ? 1 : static_cast<float>(batch.global_size) / masked;
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    if (lanes.first != 0) return;
    const auto select = [&](int token, int slot) {
      const int row = offsets.as<int32_t>()[n] + token;
      slot_of.as<int32_t>()[row] = slot;
      row_of.as<int32_t>()[slot] = row;
      origins.as<int32_t>()[slot] = n * tokens + token;
    };
    select(0, n);
    int masked = 0;
    for (int before = 0; before < n; ++before)
      masked += GatherText::sample_at(batch, before)[GatherText::kMasked];
    const int32_t* sample = GatherText::sample_at(batch, n);
    for (int t = 1; t < sample[GatherText::kLength]; ++t) {
      const int label = sample[GatherText::kFields + tokens + t];
      if (label < 0) continue;
      select(t, offsets.count() + masked);
      labels.as<int32_t>()[masked] = label;
      ++masked;
    }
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
