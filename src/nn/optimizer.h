#pragma once

#include "nn/model.h"

namespace ddp {

// SGD, Adam or AdamW over all of a model's parameters.
class Optimizer {
 public:
  Optimizer(Backend& backend, const Model& model, UpdateRule rule);

  // Clips the gradients if the rule says so, and updates the weights.
  void step(const StepState* state);

  // Whether a step is just weights -= lr * gradients, which backward can do by itself.
  bool is_plain_sgd() const {
    return !first_moment_ && rule_.weight_decay == 0 && rule_.max_norm == 0;
  }

  // Named <moment>.<parameter>, with PyTorch's names for the moments.
  StateDict state_dict() const;

  // Refuses tensors that are not exactly this rule's moments of this model.
  void load_state_dict(StateDict tensors);

  // The arrays that the rule keeps, by the prefix of their tensors' names.
  std::map<std::string, float*> moments() const;

 private:
  Backend& backend_;
  const Model& model_;
  UpdateRule rule_;
  std::shared_ptr<float> clip_factor_;
  std::shared_ptr<float> first_moment_;
  std::shared_ptr<float> second_moment_;
  std::shared_ptr<uint8_t> exempt_;  // from decay
};

}  // namespace ddp
