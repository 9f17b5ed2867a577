// The optimizer's state on its way to and from a checkpoint, which rank 0 alone writes and reads.
#pragma once

#include "engine/nn/optimizer.h"
#include "engine/train/replica.h"

namespace ddp {

// Where it is sharded, no rank has room for all of it. So rank 0 asks for one moment at a time,
// and that passes through the gradient array, which is idle between steps.
class OptimizerState {
 public:
  OptimizerState(Replica replica, Communicator& communicator, Optimizer& optimizer, bool is_sharded)
      : replica_(replica),
        communicator_(communicator),
        optimizer_(optimizer),
        is_sharded_(is_sharded) {}

  // As World::on_root(), for work that may use the next two.
  void on_root(const std::function<void()>& work);
  StateDict state_dict(const Downloader& download);
  void load_state_dict(StateDict tensors);

  // After a load, on all ranks.
  void broadcast();

  // Unless it is sharded.
  Arrays arrays() const { return optimizer_.moment_arrays(); }

 private:
  enum Direction { kGather, kScatter, kDirections };

  void call(Direction direction, float* moment);
  void answer(int request);

  Replica replica_;
  Communicator& communicator_;
  Optimizer& optimizer_;
  bool is_sharded_;
  const float* gathered_ = nullptr;
};

}  // namespace ddp
