// Operations as they are recorded: on tensors that have no memory yet.
#pragma once

#include <deque>
#include <memory>

#include "engine/ops/op.h"

namespace ddp {

// How many rows a packed tensor has: a share of the micro-batch's, and some more for each sample.
struct PackedRows {
  int most = 0;  // for each sample; 0 if the tensor is not packed
  double share = 1;
  int more = 0;

  bool operator==(const PackedRows& other) const {
    return most == other.most && share == other.share && more == other.more;
  }
};

// In a list, a tensor's `data` points to one of these, which also tells it from all others.
struct Storage {
  const std::shared_ptr<float>* array = nullptr;  // an activation's is chosen after the recording
  size_t offset = 0;                              // in elements
  size_t end = 0;           // of a trained parameter or its gradient, in their flat arrays
  bool per_sample = false;  // its first dimension is the micro-batch
  bool is_output = false;   // someone reads it after the last operation
  Storage* gradient_of = nullptr;
  const std::shared_ptr<float>* bf16_array = nullptr;  // of a parameter: a copy of `array`, rounded
  PackedRows packed{};  // if it is packed, its first dimension is these and not the samples

  // A per-sample tensor's first extent.
  int count_in(const MicroBatch& batch) const;

  static Storage& of(const Tensor& tensor) { return *tensor.as<Storage>(); }
};

// A copy of a list has the same tensors.
class OpList {
 public:
  Tensor make(Tensor shape, const Storage& storage) {
    shape.data = &storage_->emplace_back(storage);
    return shape;
  }

  // A new activation of x's shape and type.
  Tensor like(const Tensor& x) {
    Storage storage;
    storage.per_sample = Storage::of(x).per_sample;
    storage.packed = Storage::of(x).packed;
    return make(x, storage);
  }

  // Some whole blocks of one of the flat arrays.
  Tensor blocks(const std::shared_ptr<float>& array, size_t offset, size_t floats) {
    const Tensor shape =
        matrix_at(nullptr, floats / kParameterBlock, kParameterBlock, kParameterBlock);
    return make(shape, {&array, offset});
  }

  Ops ops;
  int most_samples = 0;  // where a backend has made it take more at once than it was recorded for

 private:
  std::shared_ptr<std::deque<Storage>> storage_ = std::make_shared<std::deque<Storage>>();
};

bool have_one_shape(const Tensor& a, const Tensor& b);

// A list's tensor as a view of its memory.
Tensor located(Tensor tensor, const MicroBatch& batch);

// Makes a copy of a list's operation ready to run on that micro-batch.
void locate(Op& op, const MicroBatch& batch);

// For each operation: from which offset on no later one writes to the gradient array. Backward
// finishes that array from its end.
std::vector<size_t> final_offsets(Ops& ops);

}  // namespace ddp
