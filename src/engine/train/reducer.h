// The way from a rank's gradients to the update. PyTorch's DDP has a class of the same name.
#pragma once

#include "engine/dist/communicator.h"
#include "engine/nn/optimizer.h"

namespace ddp {

// A step makes these calls in this order.
class Reducer {
 public:
  virtual ~Reducer() = default;

  // What a sample's loss is multiplied by. With 1 / the global batch, the all-reduce gives the
  // gradient of the mean loss.
  virtual float sample_weight(int global_batch_size) const {
    return 1.0F / static_cast<float>(global_batch_size);
  }

  virtual void start_micro_batch(bool /*is_first*/, bool /*is_last*/) {}

  // During backward: the micro-batch's gradients from `offset` on are final.
  virtual void finished(size_t /*offset*/) {}

  virtual void all_reduce() = 0;
  virtual void update(const StepState* state) = 0;

  // Whether finished() and all_reduce() have work to do on a lone rank.
  virtual bool works_alone() const { return false; }
};

// One all-reduce after backward, and then the update. The reference path trains with it.
class PlainReducer : public Reducer {
 public:
  PlainReducer(const Model& model, Communicator& communicator, Optimizer& optimizer)
      : gradients_(model.gradients_and_loss()),
        communicator_(communicator),
        optimizer_(optimizer) {}

  void all_reduce() override {
    communicator_.start_all_reduce(gradients_.data(), gradients_.size());
    communicator_.finish_all_reduces();
  }

  void update(const StepState* state) override { optimizer_.step(state); }

 protected:
  std::span<float> gradients_;  // and the loss, last
  Communicator& communicator_;
  Optimizer& optimizer_;
};

// Starts the all-reduce of each bucket as soon as backward has filled it.
class OverlappingReducer final : public PlainReducer {
 public:
  OverlappingReducer(const PlainReducer& plain, size_t bucket_floats)
      : PlainReducer(plain), bucket_floats_(bucket_floats) {}

  void start_micro_batch(bool /*is_first*/, bool is_last) override {
    unsent_ = is_last ? gradients_.size() : 0;  // earlier ones only accumulate
  }

  void finished(size_t offset) override {
    if (offset >= unsent_ || (offset > 0 && unsent_ - offset < bucket_floats_)) return;
    communicator_.start_all_reduce(&gradients_[offset], unsent_ - offset);
    unsent_ = offset;
  }

  void all_reduce() override { communicator_.finish_all_reduces(); }

 private:
  size_t bucket_floats_;
  size_t unsent_ = 0;  // the gradients before this offset
};

// For plain SGD with one micro-batch a rank: backward updates the weights, and writes no gradients.
// Each of R ranks steps R times as far, and they take the mean:
//   w - lr Σ g = mean(w - lr R g)
class FusedSgdReducer final : public Reducer {
 public:
  FusedSgdReducer(int ranks, std::function<void()> average)
      : ranks_(ranks), average_(std::move(average)) {}

  float sample_weight(int global_batch_size) const override {
    return ranks_ * Reducer::sample_weight(global_batch_size);
  }
  void all_reduce() override { average_(); }
  void update(const StepState* /*state*/) override {}

 private:
  int ranks_;
  std::function<void()> average_;
};

// Only the loss is all-reduced, so the replicas drift apart.
class UnsyncedReducer final : public PlainReducer {
 public:
  UnsyncedReducer(const PlainReducer& plain, int loss_floats) : PlainReducer(plain) {
    gradients_ = gradients_.last(loss_floats);
  }
};

}  // namespace ddp
