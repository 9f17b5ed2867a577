#include "engine/ops/op_list.h"

#include <algorithm>

namespace ddp {

bool have_one_shape(const Tensor& a, const Tensor& b) {
  return std::ranges::equal(a.shape, b.shape) && a.rank == b.rank && a.stride == b.stride &&
         Storage::of(a).per_sample == Storage::of(b).per_sample &&
         Storage::of(a).packed == Storage::of(b).packed;
}

int Storage::count_in(const MicroBatch& batch) const {
  if (packed.most == 0) return batch.size;
  const double wanted = std::ceil(packed.share * batch.rows) + packed.more * batch.size;
  return static_cast<int>(std::min<double>(wanted, packed.most * batch.size));
}

Tensor located(Tensor tensor, const MicroBatch& batch) {
  const Storage& storage = Storage::of(tensor);
  tensor.data = reinterpret_cast<char*>(storage.array->get()) +
                storage.offset * static_cast<size_t>(tensor.element_bytes());
  if (storage.per_sample) tensor.shape[0] = storage.count_in(batch);
  return tensor;
}

void locate(Op& op, const MicroBatch& batch) {
  Signature signature = op.signature();
  signature.bind(batch);
  for (const Signature::Argument& argument : signature) {
    // Only parameters add up their micro-batches. A computed weight's gradient starts anew.
    if (argument.gradient != nullptr && !batch.is_first && Storage::of(*argument.tensor).end != 0)
      argument.gradient->accumulate = true;
    *argument.tensor = located(*argument.tensor, batch);
  }
}

std::vector<size_t> final_offsets(Ops& ops) {
  std::vector<size_t> offsets(ops.size());
  size_t unfinished = 0;
  for (size_t i = ops.size(); i-- > 0;) {
    offsets[i] = unfinished;
    for (const Signature::Argument& argument : ops[i].signature()) {
      if (argument.access != Signature::kRead)
        unfinished = std::max(unfinished, Storage::of(*argument.tensor).end);
    }
  }
  return offsets;
}

}  // namespace ddp
