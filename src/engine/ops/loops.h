// An operation is a struct of tensors and numbers, and each accepts tensors of no samples.
//   declare(op)  says what it reads and writes: see signature.h.
//   run(on)      is its plain form: one or more of these loops, which the host and the GPU both
//                offer, over arithmetic that is compiled for both.
//
//   on.elements(t, op)        op.element(r, c) for each of t's, in any order.
//   on.rows(count, cols, op)  op.row(r, lanes) for each row. Its lanes share the columns.
//   on.total(t, op)           the same, and op.finish() gets the sum of what the lanes return.
//   on.columns(t, op)         op.finish(c, sums) gets the sum of op.terms(r, c) down each column.
//                             It asks for each element once, so terms() may also write there.
//   on.multiply(matmul)       a matrix product for each sample.
//   on.chain(op)              the stages of a chain: see chain.h.
//
// Linear layers and convolutions have a plain form for the host alone: a GPU's libraries do them.
#pragma once

#include <cmath>
#include <tuple>

#include "engine/core/tensor.h"

namespace ddp {

class HostLoops;

// What one element adds to the two sums that a loop keeps.
struct Terms {
  float first = 0;
  float second = 0;
};

struct Sums {
  double first = 0;
  double second = 0;

  DDP_ANYWHERE void operator+=(Sums other) {
    first += other.first;
    second += other.second;
  }
};

// A lane takes the columns first, first + count, ... On a GPU, the 32 threads of a warp are lanes.
struct OneLane {
  static constexpr int first = 0;
  static constexpr int count = 1;

  static float sum(float own) { return own; }
  static float max(float own) { return own; }
};

// Not fmaxf, which would turn a NaN into zero and hide that the run has diverged.
DDP_ANYWHERE inline float rectified(float x) { return x < 0 ? 0 : x; }

}  // namespace ddp
