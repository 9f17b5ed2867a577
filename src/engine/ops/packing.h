// Samples of different lengths need no padding if their tokens are packed: each token is a row of
// (rows, 1, cols), and each sample starts where the one before it ends. A GPU's graph needs a fixed
// size, so surplus rows may follow. Those stay finite, and get no gradient.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// A row's origin is where it would lie with padding, sample x tokens + token. A surplus row has -1.
struct PackTokens {
  int tokens;                 // that a sample has at most
  Tensor lengths, offsets;    // (count, 1). An offset is the sample's first row
  Tensor origins, positions;  // (rows, 1)

  void declare(Signature& op) { op.reads(lengths).writes(offsets, origins, positions); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(origins, *this);
    on.rows(lengths.rows(), tokens, *this);
  }

  DDP_ANYWHERE void element(int r, int /*c*/) const {
    origins.as<int32_t>()[r] = -1;
    positions.as<int32_t>()[r] = 0;
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int n, Lanes lanes) const {
    int offset = 0;
    for (int before = 0; before < n; ++before) offset += lengths.as<int32_t>()[before];
    if (lanes.first == 0) offsets.as<int32_t>()[n] = offset;
    for (int t = lanes.first; t < lengths.as<int32_t>()[n]; t += lanes.count) {
      origins.as<int32_t>()[offset + t] = n * tokens + t;
      positions.as<int32_t>()[offset + t] = t;
    }
  }
};

// From (count, tokens) to (rows, 1). Surplus rows get zero.
struct PackIds {
  Tensor padded, origins, packed;

  void declare(Signature& op) { op.reads(padded, origins).writes(packed); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(packed, *this);
  }
  DDP_ANYWHERE void element(int r, int /*c*/) const {
    const int origin = origins.as<int32_t>()[r];
    packed.as<int32_t>()[r] = origin < 0 ? 0 : padded.as<int32_t>()[origin];
  }
};

// y[r] = x[index[r]], or zeros where the index is -1.
struct SelectRows {
  Tensor x, index, y;

  void declare(Signature& op) { op.reads(x, index).writes(y).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const int from = index.as<int32_t>()[r];
    for (int c = lanes.first; c < y.cols(); c += lanes.count)
      y.set(r, c, from < 0 ? 0 : x.at(from, c));
  }
};

// y gets the first or the last of x's rows, and zeros where it has more than x.
struct CopyRows {
  bool are_last;
  Tensor x, y;

  void declare(Signature& op) { op.reads(x).writes(y).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const std::ptrdiff_t from = are_last ? r + x.rows() - y.rows() : r;
    for (int c = lanes.first; c < y.cols(); c += lanes.count)
      y.set(r, c, from >= 0 && from < x.rows() ? x.at(from, c) : 0);
  }
};

using PackingOps = std::tuple<PackTokens, PackIds, SelectRows, CopyRows>;

}  // namespace ddp
