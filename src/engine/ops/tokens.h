// What makes and rearranges sequences of tokens, (count, tokens, cols).
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// A token for each square of the image, in row order. Its columns are in a filter's order.
struct Patches {
  int size;
  Tensor images;
  Tensor tokens;          // (count, patches, size x size x channels)
  bool backward = false;  // from the tokens to the images

  void declare(Signature& op) {
    op.reads(backward ? tokens : images)
        .writes(backward ? images : tokens)
        .takes(Signature::kAnyType);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(tokens.rows() * size, size * images.cols(), *this);
  }

  // One line of a patch, which lies in one piece on both sides.
  template <class Lanes>
  DDP_ANYWHERE void row(int line, Lanes lanes) const {
    const int token = line / size;
    const int across = images.width() / size;
    const int pixel =
        (token / across * size + line % size) * images.width() + token % across * size;
    const int length = size * images.cols();
    for (int i = lanes.first, c = line % size * length; i < length; i += lanes.count) {
      if (backward) {
        images.set(pixel, i, tokens.at(token, c + i));
      } else {
        tokens.set(token, c + i, images.at(pixel, i));
      }
    }
  }
};

// y[n, t] = x[n, t + offset]. Where x has no such token, y gets `filler`, or else zeros.
struct ShiftTokens {
  int offset = 0;
  Tensor x;
  Tensor filler{};  // (cols), optional
  Tensor y;

  void declare(Signature& op) {
    op.reads(x, filler).writes(y).takes(filler ? Signature::kAnyToFp32 : Signature::kAnyType);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int t = r % y.area() + offset;
    const bool inside = t >= 0 && t < x.area();
    for (int c = lanes.first; c < y.cols(); c += lanes.count) {
      y.set(r, c, inside ? x.at(r / y.area() * x.area() + t, c) : filler ? filler[0][c] : 0);
    }
  }
};

// y[n, t] = x[n, t] + table[t]
struct AddPositions {
  Tensor x, table, y;

  void declare(Signature& op) {
    op.reads(x, table).writes(y).takes(Signature::kAnyToFp32).in_place();
  }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(y, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    y.set(r, c, x.at(r, c) + table[r % y.area()][c]);
  }
};

// dtable[t] = the sum over the samples of dy[n, t]: the gradient of what all samples share.
struct SumSamples {
  Tensor dy;
  Gradient dtable;

  void declare(Signature& op) { op.reads(dy).writes(dtable).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(dtable, *this);
  }
  DDP_ANYWHERE void element(int t, int c) const {
    float sum = 0;
    for (int n = 0; t < dy.area() && n < dy.count(); ++n) sum += dy.at(n * dy.area() + t, c);
    dtable.put(t, c, sum);
  }
};

// From the samples of a TokenLoader. A token's label is the next one.
struct GatherTokens {
  MicroBatch batch{};
  Tensor ids, labels;  // (count, tokens)

  void declare(Signature& op) { op.reads(batch).writes(ids, labels); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(ids, *this);
  }
  DDP_ANYWHERE void element(int n, int t) const {
    const auto* text = reinterpret_cast<const uint16_t*>(batch.input(n));
    ids.as<int32_t>()[n * ids.cols() + t] = text[t];
    labels.as<int32_t>()[n * ids.cols() + t] = text[t + 1];
  }
};

// y[n, t] = table[ids[n, t]]
struct Embedding {
  Tensor table, ids, y;

  void declare(Signature& op) { op.reads(table, ids).writes(y); }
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

  // With a table of two rows, two workers would do it all.
  bool sums_columns() const { return dtable.rows() == 2 && padding_id < 0; }

  void declare(Signature& op) { op.reads(ids, dy).writes(dtable); }
  template <class Loops>
  void run(Loops& on) const {
    if (sums_columns()) return on.columns(dy, *this);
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

using TokenOps = std::tuple<Patches, ShiftTokens, AddPositions, SumSamples, Embedding,
                            EmbeddingBackward, GatherTokens>;

}  // namespace ddp
