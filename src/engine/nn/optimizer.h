#pragma once

#include "engine/nn/model.h"

namespace ddp {

// A run of floats in the flat arrays.
struct Shard {
  size_t offset;
  size_t floats;
};

// SGD, Adam or AdamW over all of a model's parameters, or over some shards of them.
class Optimizer {
 public:
  Optimizer(Backend& backend, const Model& model, UpdateRule rule, std::vector<Shard> shards = {});

  // Clips the gradients if the rule says so, and updates the weights.
  void step(const StepState* state);

  // The same where only its shards have their gradients. `all_reduce` gets one float.
  void step_on_shards(const StepState* state, const std::function<void(float*)>& all_reduce);

  bool clips() const { return rule_.max_norm != 0; }

  // Whether a step is just weights -= lr * gradients, which backward can do by itself.
  bool is_plain_sgd() const {
    return !first_moment_ && rule_.weight_decay == 0 && rule_.max_norm == 0;
  }

  // A moment of shards is whole only in the gradient array. These bring it there, and back.
  using Move = std::function<void(float* moment)>;

  // Named <moment>.<parameter>, with PyTorch's names for the moments.
  StateDict state_dict(const Move& gather = {}) const;

  // Refuses tensors that are not exactly this rule's moments of this model.
  void load_state_dict(StateDict tensors, const Move& scatter = {});

  Tensor gradients_of(Shard shard) const;

  // Between its own shards in a moment, where they lie end to end, and in the gradient array.
  void copy_shards(float* moment, bool to_gradients) const;

  // The arrays that the rule keeps, by the prefix of their tensors' names.
  std::map<std::string, float*> moments() const;

 private:
  void update(const StepState* state);

  Backend& backend_;
  const Model& model_;
  UpdateRule rule_;
  std::vector<Shard> shards_;
  std::shared_ptr<float> clip_factor_;
  std::shared_ptr<float> first_moment_;
  std::shared_ptr<float> second_moment_;
  std::shared_ptr<uint8_t> exempt_;  // from decay
};

}  // namespace ddp
