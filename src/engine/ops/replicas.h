// What ranks do to the flat arrays on their way between them. The tensors are in blocks, as in
// update.h, and on a CPU too they may be of bf16.
#pragma once

#include <functional>

#include "engine/ops/update.h"

namespace ddp {

// A lane's share of one block, in registers. The type is asked once, so that the loops vectorise.
template <class Lanes>
struct BlockOfLane {
  static constexpr int kSize = kParameterBlock / Lanes::count;

  Lanes lanes;
  float values[kSize]{};

  DDP_ANYWHERE void load(const Tensor& from, std::ptrdiff_t r) {
    const std::ptrdiff_t first = r * kParameterBlock + lanes.first;
    if (from.type == Tensor::bf16) {
      for (int i = 0; i < kSize; ++i)
        values[i] = from_bf16(from.as<uint16_t>()[first + i * Lanes::count]);
    } else {
      for (int i = 0; i < kSize; ++i) values[i] = from.as<float>()[first + i * Lanes::count];
    }
  }

  DDP_ANYWHERE void store(Tensor to, std::ptrdiff_t r) const {
    const std::ptrdiff_t first = r * kParameterBlock + lanes.first;
    if (to.type == Tensor::bf16) {
      for (int i = 0; i < kSize; ++i)
        to.as<uint16_t>()[first + i * Lanes::count] = to_bf16(values[i]);
    } else {
      for (int i = 0; i < kSize; ++i) to.as<float>()[first + i * Lanes::count] = values[i];
    }
  }
};

// Between fp32 and bf16, or within one of them. Without x, y gets zeros.
struct CopyBlocks {
  Tensor x, y;

  void declare(Signature& op) { op.reads(x).writes(y).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(y.rows(), y.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    BlockOfLane<Lanes> block{lanes};
    if (x) block.load(x, r);
    block.store(y, r);
  }
};

// sum = earlier + rank 0's part + rank 1's + ..., in that order.
struct AddParts {
  Tensor earlier;   // optional
  Tensor received;  // `part_rows` from each rank, with a gap for this one's
  int part_rows;
  int ranks, rank;
  Tensor own, sum;

  void declare(Signature& op) {
    op.reads(earlier, received, own).writes(sum).takes(Signature::kAnyType);
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(sum.rows(), sum.cols(), *this);
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    BlockOfLane<Lanes> total{lanes};
    BlockOfLane<Lanes> term{lanes};
    if (earlier) total.load(earlier, r);
    for (int from = 0; from < ranks; ++from) {
      term.load(from == rank ? own : received, from == rank ? r : from * part_rows + r);
      for (int i = 0; i < term.kSize; ++i) total.values[i] += term.values[i];
    }
    total.store(sum, r);
  }
};

// A call to the other ranks, at its place in a step. The host makes it, whatever the backend.
struct Collective {
  using Call = std::function<void(const MicroBatch&)>;

  const char* name;
  const Call* call;
  bool waits = true;  // otherwise it only starts, and only on a step's last micro-batch
  Tensor values{};    // what it sends or receives, if anything
  MicroBatch batch{};

  void declare(Signature& op) { op.reads(batch).updates(values); }
  template <class Loops>
  void run(Loops& /*on*/) const {
    (*call)(batch);
  }
};

// In a step of several micro-batches, what comes before this runs for each, and the rest once.
struct EndOfMicroBatch {
  void declare(Signature& /*op*/) {}
  template <class Loops>
  void run(Loops& /*on*/) const {}
};

using ReplicaOps = std::tuple<Collective, EndOfMicroBatch, CopyBlocks, AddParts>;

}  // namespace ddp
