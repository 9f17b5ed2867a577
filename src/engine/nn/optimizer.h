#pragma once

#include "engine/nn/model.h"

namespace ddp {

// SGD, Adam or AdamW over all of a model's parameters, or over some shards of them.
class Optimizer {
 public:
  Optimizer(Backend& backend, const Model& model, UpdateRule rule, std::vector<Shard> shards = {});

  // Each adds its operations to a step. Clipping finds the norm that the update then scales the
  // gradients by, if the rule asks for it.
  void record_clipping(OpList& step) const;
  void record_update(OpList& step) const;

  // Clipping where only its shards have their gradients. `all_reduce` is of squared_norm().
  void record_clipping_of_shards(OpList& step, const Collective& all_reduce) const;
  float* squared_norm() const { return squared_norm_.get(); }

  bool clips() const { return rule_.max_norm != 0; }

  // With shards, a whole moment fits only in the gradient array. These bring it there, and back.
  using Move = std::function<void(float* moment)>;

  // Named <moment>.<parameter>, with PyTorch's names for the moments.
  StateDict state_dict(const Downloader& download, const Move& gather = {}) const;

  // Refuses tensors that are not exactly this rule's moments of this model.
  void load_state_dict(StateDict tensors, const Move& scatter = {});

  Tensor gradients_of(Shard shard) const;

  // Between its own shards in a moment, where they lie end to end, and in the gradient array.
  void copy_shards(float* moment, bool to_gradients) const;

  // The arrays that the rule keeps, by the prefix of their tensors' names.
  std::map<std::string, float*> moments() const;
  Arrays moment_arrays() const;  // unless it is sharded

 private:
  Tensor squared_norm_in(OpList& step) const;

  Backend& backend_;
  const Model& model_;
  UpdateRule rule_;
  std::vector<Shard> shards_;
  std::shared_ptr<float> squared_norm_;
  std::shared_ptr<float> first_moment_;
  std::shared_ptr<float> second_moment_;
  std::shared_ptr<float> exempt_;  // from decay: see Update
};

}  // namespace ddp
