#pragma once

#include <span>

#include "engine/nn/buffer_pool.h"
#include "engine/nn/tape.h"

namespace ddp {

// Records one micro-batch, from its samples to its loss. Returns the output that the loss takes.
using Forward = std::function<Tensor(Tape&)>;

// The same for a model that is never trained, and so needs no memory for backward.
Forward evaluation_only(const Forward& forward);

// What a model is like, found without any memory for it.
struct ModelSummary {
  explicit ModelSummary(const Forward& forward);

  // No convolution, and no batch norm: a micro-batch can be cut up and nothing changes.
  bool is_dense() const;

  // Frozen ones too, in the order of their first use.
  std::vector<ParameterLayout::Parameter> parameters() const;

  ModelArrays arrays;
  double multiply_adds = 0;  // of one sample's forward pass
};

// In backend memory, each of whole blocks.
using Arrays = std::vector<std::span<float>>;

// A run of floats in the flat arrays.
struct Shard {
  size_t offset;
  size_t floats;
};

// A recorded model, with all the memory that micro-batches up to that size need.
class Model {
 public:
  // With a decay it keeps a moving average of its weights and buffers, and evaluates that.
  Model(Backend& backend, const Forward& forward, int micro_batch_size,
        std::optional<double> ema_decay = {});

  // Forward, loss and backward for one micro-batch. A step starts with these operations.
  const OpList& training_list() const { return training_; }
  void backpropagate(const MicroBatch& batch);

  // Forward alone, without dropout or augmentation and with the running statistics. Adds to the
  // micro-batch's scores, and returns the output.
  Tensor evaluate(const MicroBatch& batch);
  Tensor output_of(const MicroBatch& batch) const { return located(output_, batch); }
  const OpList& evaluation_list() const { return evaluation_; }

  // For the rest of a step's list: parts of the flat arrays, and what follows each update.
  Tensor weights_in(OpList& step, Shard part) const;
  Tensor gradients_in(OpList& step, Shard part) const;
  Tensor loss_in(OpList& step) const;
  Tensor bf16_weights_in(OpList& step, Shard part) const;  // absent if it keeps no such copy
  void record_moving_average(OpList& step) const;

  // Whoever writes parameters outside a step calls this afterwards. Loading does so by itself.
  void refresh_bf16_copies();

  const ParameterLayout& layout() const { return arrays_.layout; }
  int micro_batch_size() const { return micro_batch_size_; }
  int evaluation_batch_size() const {
    return std::max(micro_batch_size_, evaluation_.most_samples);
  }
  int scores() const { return scores_; }
  float* weights() const { return arrays_.weights.get(); }
  std::shared_ptr<float>& weights_memory() {
    return arrays_.weights;
  }  // for a communicator to move them
  const ParameterLayout& frozen_layout() const { return arrays_.frozen_layout; }

  bool has_batch_norm() const { return arrays_.buffer_layout.size() != 0; }

  // The buffers that evaluate() reads, and all that load_state_dict() fills.
  std::span<float> buffers() const {
    return {evaluated_.buffers.get(), arrays_.buffer_layout.size()};
  }
  Arrays arrays() const;

  // Those that are the same on every rank: no buffers, but a teacher's weights.
  Arrays replicated_arrays() const;
  Arrays buffer_arrays() const {
    return {{arrays_.buffers.get(), arrays_.buffer_layout.size()},
            {average_.buffers.get(), average_.buffer_layout.size()}};
  }

  // The step's loss rides behind the last gradient, so one all-reduce takes both.
  std::span<float> gradients_and_loss() const {
    return {arrays_.gradients.get(), layout().size() + arrays_.loss_floats};
  }
  float* loss() const { return &gradients_and_loss()[layout().size()]; }
  int loss_floats() const { return arrays_.loss_floats; }

  // Parameters and buffers.
  StateDict random_state_dict(uint64_t seed) const;
  StateDict state_dict() const { return state_dict(backend_.downloader()); }
  StateDict state_dict(const Downloader& download) const {
    return arrays_.export_tensors(download);
  }
  StateDict average_state_dict(const Downloader& download) const;  // empty if it keeps none
  // The average starts from `tensors`, unless it is given.
  void load_state_dict(const StateDict& tensors, const StateDict& average = {});
  void load_constants(const StateDict& tensors);

  // Loads what random_state_dict() gives, but draws it on the device.
  void draw_weights(uint64_t seed);

  // The name of a tensor that holds a NaN or an infinity, in the model or in its average.
  std::optional<std::string> first_not_finite() const;

 private:
  struct Bf16Copy {
    std::shared_ptr<float>& copy;
    const std::shared_ptr<float>& original;
    size_t floats;
  };
  std::array<Bf16Copy, 3> bf16_copies();
  int largest_evaluation_batch(const Forward& forward);

  Backend& backend_;
  std::optional<double> ema_decay_;
  ModelArrays arrays_;
  ModelArrays average_;
  ModelArrays& evaluated_ = ema_decay_ ? average_ : arrays_;
  BufferPool pool_;
  int micro_batch_size_;
  OpList training_;
  OpList evaluation_;
  Tensor output_;  // of the evaluation
  int scores_ = 0;
  std::shared_ptr<Sums> not_finite_ = backend_.make<Sums>();
  bool has_bf16_weights_ = false;
};

}  // namespace ddp
