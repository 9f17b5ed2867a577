#pragma once

#include "data/sampler.h"
#include "dist/world.h"
#include "train/reducer.h"

namespace ddp {

// One rank's copy of the model. Replicas start equal and apply the same summed gradients, so they
// stay equal: that is all there is to data-parallel training.
struct Replica {
  World& world;
  Backend& backend;
  Model& model;

  // Calls visit(batch, is_first, is_last) on this rank's share of the `slice` samples at the
  // state's position. An empty share is one batch of no rows, whose gradients are zeros.
  template <class Visit>
  void for_each_batch(const Samples& data, int slice, const StepState* state,
                      const Visit& visit) const {
    const int share = rank_batch_size(slice, world.rank(), world.size());
    int done = 0;
    do {
      const int rows = std::min(model.max_rows(), share - done);
      const int first = world.rank() + done * world.size();
      visit(Batch{data, state, first, /*stride=*/world.size(), rows}, done == 0,
            done + rows == share);
      done += rows;
    } while (done < share);
  }

  // Queues one optimizer step on that slice.
  void step(const Samples& data, int slice, StepState* state, Reducer& reducer,
            const Schedule& schedule) const {
    const float weight = reducer.sample_weight(slice);
    for_each_batch(data, slice, state, [&](const Batch& batch, bool is_first, bool is_last) {
      const GradientSink sink{reducer.start_batch(is_first, is_last), state};
      model.backpropagate(batch, weight, sink, [&](size_t offset) { reducer.finished(offset); });
    });
    reducer.sum();
    reducer.update(state);
    backend.advance(schedule, state, slice, model.loss());
  }
};

}  // namespace ddp
