#pragma once

#include "data/dataset.h"
#include "dist/communicator.h"
#include "dist/world.h"
#include "nn/optimizer.h"
#include "recipe.h"

namespace ddp {

// A data set in backend memory, with the order in which to take it.
class PlacedData {
 public:
  PlacedData(Backend& backend, const Dataset& data, const ModelDescription& description);

  // Gives up `count` of the whole set's samples, which the seed picks, and returns them.
  PlacedData split_off(int count, uint64_t seed);

  // A permutation of 0 to samples().count - 1.
  void set_order(std::vector<int32_t> order);
  const Samples& samples() const { return samples_; }

 private:
  void take(std::vector<int32_t> members);

  Backend& backend_;
  std::shared_ptr<const void> pixels_;
  std::shared_ptr<const void> labels_;
  std::shared_ptr<Affine> affine_;
  std::vector<int32_t> members_;  // by their numbers in the file
  std::shared_ptr<int32_t> order_;
  Samples samples_;
};

// How a step does its work. None of it changes what is learnt.
struct StepPlan {
  bool fuse_update = false;
  size_t bucket_floats = SIZE_MAX;  // so many finished gradients are summed while backward goes on
  bool sync = true;                 // the exception: without it, only the loss is summed
  Timeline* timeline = nullptr;     // gets the step's phases
};

constexpr const char* kWaitingForSums = "waiting for the sums";

struct EvaluationPlan {
  int64_t burst = INT_MAX;  // batches, after which all ranks call `pause`
  std::function<void()> pause{};
  // Gets each of this rank's samples, by its position, with the probability of each class.
  std::function<void(int, const std::vector<float>&)> observe{};
};

// One rank's copy of the model. Replicas start equal and apply the same summed gradients, so they
// stay equal: that is all there is to data-parallel training.
struct Replica {
  World& world;
  Backend& backend;
  Model& model;

  // Queues one optimizer step on the `slice` samples at the state's position.
  void step(const Samples& data, int slice, StepState* state, Communicator& communicator,
            Optimizer& optimizer, StepPlan plan) const;

  // Batch norm's running statistics are the one thing in which replicas differ. Rank 0's count.
  void share_buffers() const;

  // The largest difference between a weight of any rank and rank 0's.
  double drift() const;

  // Each rank scores its share of the samples.
  Evaluation evaluate(const Samples& data, const EvaluationPlan& plan = {}) const;
};

}  // namespace ddp
