#pragma once

#include "engine/dist/world.h"
#include "engine/train/reducer.h"
#include "engine/train/sampler.h"

namespace ddp {

// One rank's copy of the model. Replicas start equal and apply the same all-reduced gradients, so
// they stay equal: that is all there is to data-parallel training.
struct Replica {
  World& world;
  Backend& backend;
  Model& model;
  bool is_reproducible = false;

  int dealt() const { return is_reproducible ? model.micro_batch_size() : 1; }

  // Calls visit(micro-batch, is_last) on this rank's part of a global batch. A rank with no samples
  // takes one empty micro-batch, whose gradients are zeros.
  template <class Visit>
  void for_each_micro_batch(MicroBatch batch, int global_batch_size, const Visit& visit) const {
    if (is_reproducible) return for_each_fixed_micro_batch(batch, global_batch_size, visit);
    int left = rank_batch_size(global_batch_size, world.rank(), world.size());
    batch.first += world.rank();
    batch.stride = world.size();
    do {
      batch.size = std::min(model.micro_batch_size(), left);
      left -= batch.size;
      visit(batch, left == 0);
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
    for (int64_t done = 0; done < global_batch_size;) {
      const int64_t own = std::min(done + world.rank() * size, global_batch_size);
      batch.first = first + static_cast<int>(own);
      batch.size = static_cast<int>(std::min(size, global_batch_size - own));
      batch.moves_statistics = own == 0;
      visit(batch, (done += size * world.size()) >= global_batch_size);
    }
  }

  // Queues one optimizer step on the global batch at the state's position.
  void step(const Samples& data, int global_batch_size, StepState* state, Reducer& reducer,
            const Schedule& schedule) const {
    const MicroBatch whole{.samples = data,
                           .state = state,
                           .scale = reducer.sample_weight(global_batch_size),
                           .global_size = global_batch_size};
    for_each_micro_batch(whole, global_batch_size, [&](const MicroBatch& batch, bool is_last) {
      reducer.start_micro_batch(batch.is_first, is_last);
      model.backpropagate(batch, [&](size_t offset) { reducer.finished(offset); });
    });
    reducer.all_reduce();
    reducer.update(state);
    model.move_average();
    backend.run(Advance{schedule, state, global_batch_size, {model.loss(), {model.loss_floats()}}});
  }
};

}  // namespace ddp
