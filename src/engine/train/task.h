// What the training loop is given. It knows neither what a sample is, nor where samples are kept.
#pragma once

#include <climits>

#include "engine/nn/model.h"
#include "engine/train/metrics.h"

namespace ddp {

// By the names of the PyTorch twin's arguments.
using Inputs = std::map<std::string, Variable>;

// A model's inputs, its loss and its metrics.
class Task {
 public:
  virtual ~Task() = default;

  // Records how a micro-batch becomes the model's inputs.
  virtual Inputs inputs(Tape& tape) const = 0;

  // Records one micro-batch, as Forward does.
  virtual Tensor forward(Tape& tape) const = 0;
  Forward as_forward() const { return std::bind_front(&Task::forward, this); }

  // From the scores of all `count` samples.
  virtual Evaluation metrics(std::span<const Sums> scores, int count) const = 0;

  // Whether the output has a logit for each class of the samples' labels.
  virtual bool has_classes() const { return false; }

  // Names the parts of a training loss, given the terms that the model logs beside it.
  virtual LossTerms terms(double /*loss*/, std::span<const double> /*logged*/) const { return {}; }
};

// Brings a data set's samples into backend memory.
class Loader {
 public:
  virtual ~Loader() = default;

  // Its addresses never change, so a recorded step can keep them.
  virtual const Samples& samples() const = 0;
  int count() const { return samples().count; }

  // At an epoch's start.
  virtual void shuffle(uint64_t /*seed*/, int64_t /*epoch*/) {}

  // Loads `count` samples from `position` on, where `step` begins. That is no more than the
  // capacity, which is a whole number of global batches. The backend is idle meanwhile.
  // If a second is not enough, it returns false and is called again.
  virtual bool load(int /*position*/, int /*count*/, int64_t /*step*/) { return true; }
  virtual void finish_loading() {}  // on all ranks together, once all have loaded
  virtual int capacity() const { return INT_MAX; }
  bool keeps_all() const { return capacity() == INT_MAX; }

  // Where tokens are packed, these are not 0: the tokens of this rank's loaded sample at a
  // position, and of the loaded step that starts there.
  struct StepTokens {
    int64_t total = 0;
    int most = 0;  // in any micro-batch of any rank
  };
  virtual int tokens_at(int /*position*/) const { return 0; }
  virtual StepTokens tokens_of_step(int /*position*/) const { return {}; }

  // Those of a micro-batch, where the state's position is `done`.
  int tokens_in(const MicroBatch& batch, int done) const {
    if (batch.size == 0 || tokens_at(done + batch.first) == 0) return 0;
    int tokens = 0;
    for (int n = 0; n < batch.size; ++n) tokens += tokens_at(done + batch.first + n * batch.stride);
    return tokens;
  }

  // What to change, if load() cannot keep up with the steps of all ranks.
  virtual std::string advice(double /*samples_per_second*/) const { return {}; }
};

struct Loaders {
  std::unique_ptr<Loader> train;
  std::unique_ptr<Loader> test{}, validation{};  // optional
  std::string checksum{};  // of the training samples, by which train_main() tells other data
};

}  // namespace ddp
