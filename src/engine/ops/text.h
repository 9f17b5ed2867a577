// From a text's samples to tokens, and from tokens to those that are masked.
#pragma once

#include "engine/ops/elementwise.h"

namespace ddp {

// Unpacks the micro-batch's samples. Each is these numbers, its padded ids, and as many labels.
struct GatherText {
  enum Field { kLength, kFirstSegment, kIsSwapped, kMaskedInGlobalBatch, kFields };

  MicroBatch batch;
  Tensor ids, is_attended, segments, labels;  // (count, tokens)
  Tensor lengths, is_swapped;                 // (count, 1)
  Tensor weights;  // (count, 1): makes a mean over samples one over masked tokens. 1 in evaluation

  auto arguments() {
    return std::tie(batch, ids, is_attended, segments, labels, lengths, is_swapped, weights);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(ids.rows(), ids.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    const int tokens = ids.cols();
    const auto* sample = reinterpret_cast<const int32_t*>(
        batch.samples.input_at(batch.position(n) % batch.samples.period));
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

// y[n, t] = table[ids[n, t]]
struct Embedding {
  Tensor table, ids, y;

  auto arguments() { return std::tie(table, ids, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const { y[r][c] = table[ids.as<int32_t>()[r]][c]; }
};

// Adds each token's gradient to its id's row. No two workers share an element, so the sums need no
// atomics, and have one order: a worker takes some columns, and the ids of one remainder.
struct EmbeddingBackward {
  static constexpr int kRemainders = 64;
  static constexpr int kColumns = 128;

  Tensor ids, dy;
  Gradient dtable;
  int padding_id;  // whose row gets none, or -1

  auto arguments() { return std::tie(ids, dy, dtable); }
  template <class Loops>
  void run(Loops& on) const {
    // With two rows, as segments have, two workers would do it all.
    if (dtable.rows() == 2 && padding_id < 0) return on.columns(dy, *this);
    if (!dtable.accumulate) on.elements(dtable, *this);
    on.rows(kRemainders * ((dy.cols() + kColumns - 1) / kColumns), static_cast<int>(dy.rows()),
            *this);
  }

  DDP_ANYWHERE void element(int r, int c) const { dtable[r][c] = 0; }

  template <class Lanes>
  DDP_ANYWHERE void row(int worker, Lanes lanes) const {
    const int first = worker / kRemainders * kColumns;
    const int end = first + kColumns < dy.cols() ? first + kColumns : dy.cols();
    for (int r = 0; r < dy.rows(); ++r) {
      const int id = ids.as<int32_t>()[r];
      if (id % kRemainders != worker % kRemainders || id == padding_id) continue;
      for (int c = first + lanes.first; c < end; c += lanes.count) dtable[id][c] += dy[r][c];
    }
  }

  DDP_ANYWHERE Terms terms(int r, int c) const {
    return ids.as<int32_t>()[r] == 0 ? Terms{dy[r][c], 0} : Terms{0, dy[r][c]};
  }
  DDP_ANYWHERE void finish(int c, Sums sums) const {
    dtable.put(0, c, sums.first);
    dtable.put(1, c, sums.second);
  }
};

// Gives each token that has a label one of a fixed number of slots. -1 stands for none.
struct ListMasked {
  Tensor labels;       // (count, tokens)
  Tensor slot_of;      // (count, tokens)
  Tensor token_of;     // (count, slots)
  Tensor slot_labels;  // (count, slots, 1)

  auto arguments() { return std::tie(labels, slot_of, token_of, slot_labels); }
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
      slot_labels.as<int32_t>()[n * slots + slot] = label;
    };
    int slot = 0;
    for (int t = 0; t < labels.cols(); ++t) {
      const int label = labels.as<int32_t>()[n * labels.cols() + t];
      slot_of.as<int32_t>()[n * labels.cols() + t] = label < 0 ? -1 : slot;
      if (label >= 0) fill(slot++, t, label);
    }
    while (slot < slots) fill(slot++, -1, -1);
  }
};

// y[n, i] = x[n, index[n, i]], or zeros where the index is -1.
struct SelectTokens {
  Tensor x, index, y;

  auto arguments() { return std::tie(x, index, y); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int t = index.as<int32_t>()[r];
    for (int c = lanes.first; c < y.cols(); c += lanes.count)
      y.set(r, c, t < 0 ? 0 : x.at(r / y.area() * x.area() + t, c));
  }
};

// In an evaluation: counts the rows that have a label.
struct CountLabels {
  MicroBatch batch;
  int score;
  Tensor labels;  // (..., 1)

  auto arguments() { return std::tie(batch, labels); }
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

struct Tanh {
  DDP_ANYWHERE static float forward(float x) { return tanhf(x); }
  DDP_ANYWHERE static float backward(float y, float dy) { return dy * (1 - y * y); }
};

using TextOps = std::tuple<GatherText, Embedding, EmbeddingBackward, ListMasked, SelectTokens,
                           CountLabels, Activation<Tanh>, ActivationBackward<Tanh>>;

}  // namespace ddp
