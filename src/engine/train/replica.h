#pragma once

#include "engine/dist/world.h"
#include "engine/nn/model.h"
#include "engine/train/sampler.h"

namespace ddp {

// One rank's copy of the model. Replicas start equal and apply the same all-reduced gradients, so
// they stay equal: that is all there is to data-parallel training.
struct Replica {
  World& world;
  Backend& backend;
  Model& model;
  bool is_reproducible = false;

  // How many neighbouring samples of a global batch go to one rank.
  int chunk_size() const { return is_reproducible ? model.micro_batch_size() : 1; }

  // Of packed tensors with so many tokens. With 0, which a loader gives if it counts none, they get
  // as many rows as with padding.
  int rows_for(int tokens) const {
    if (tokens == 0) return INT32_MAX;
    const int multiple = backend.row_multiple();
    return (tokens + multiple - 1) / multiple * multiple;
  }

  // Calls visit() on each micro-batch of this rank's part of a global batch. A rank with no samples
  // takes one empty micro-batch, whose gradients are zeros.
  template <class Visit>
  void for_each_micro_batch(MicroBatch batch, int global_batch_size, const Visit& visit) const {
    const int most =
        batch.scores != nullptr ? model.evaluation_batch_size() : model.micro_batch_size();
    if (is_reproducible) return for_each_fixed_micro_batch(batch, global_batch_size, visit);
    int left = rank_batch_size(global_batch_size, world.rank(), world.size());
    batch.first += world.rank();
    batch.stride = world.size();
    do {
      batch.size = std::min(most, left);
      left -= batch.size;
      batch.is_last = left == 0;
      visit(batch);
      batch.first += batch.size * batch.stride;
      batch.is_first = false;
    } while (left > 0);
  }

  // Here the micro-batches are the same whoever takes them: runs of neighbouring samples, each with
  // gradients of its own. All ranks take one in each round, and the last round's may be empty.
  template <class Visit>
  void for_each_fixed_micro_batch(MicroBatch batch, int64_t global_batch_size,
                                  const Visit& visit) const {
    const int64_t size = model.micro_batch_size();
    const int first = batch.first;
    for (int64_t done = 0; done < global_batch_size; done += size * world.size()) {
      const int64_t own = std::min(done + world.rank() * size, global_batch_size);
      batch.first = first + static_cast<int>(own);
      batch.size = static_cast<int>(std::min(size, global_batch_size - own));
      batch.moves_statistics = own == 0;
      batch.is_last = done + size * world.size() >= global_batch_size;
      visit(batch);
    }
  }
};

}  // namespace ddp
