// What the training loop is given. It knows neither what a sample is, nor where samples are kept.
#pragma once

#include <climits>

#include "app/output/report.h"
#include "engine/nn/model.h"

namespace ddp {

// By the names of the PyTorch twin's arguments.
using Inputs = std::map<std::string, Variable>;

// A model's inputs, its loss and its metrics.
class Task {
 public:
  virtual ~Task() = default;

  // Records how a micro-batch becomes them.
  virtual Inputs inputs(Tape& tape) const = 0;

  // Records one micro-batch, as Forward does.
  virtual Tensor forward(Tape& tape) const = 0;
  Forward as_forward() const { return std::bind_front(&Task::forward, this); }

  // From the scores of all `count` samples.
  virtual Evaluation metrics(std::span<const Sums> scores, int count) const = 0;

  // Of a training loss, and of the part of it that add_loss() counts apart.
  virtual LossTerms terms(double /*loss*/, double /*apart*/) const { return {}; }

  // For the report: what the model's output says of one sample, and what to show of all answers.
  virtual bool has_answers() const { return false; }
  virtual Answer answer(std::span<const float> /*output*/) const { return {}; }
  virtual void illustrate(Report& /*report*/) const {}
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

  // Makes sure of the samples at so many positions, from that step's on: no more than its capacity,
  // which is a whole number of global batches. The backend is idle meanwhile.
  // After a second in vain it returns false, and is to be asked again.
  virtual bool load(int /*position*/, int /*count*/, int64_t /*step*/) { return true; }
  virtual void finish_loading() {}  // on all ranks together, once all have loaded
  virtual int capacity() const { return INT_MAX; }
  bool keeps_all() const { return capacity() == INT_MAX; }

  // What to change, if load() takes too long.
  virtual std::string advice() const { return {}; }
};

struct Loaders {
  std::unique_ptr<Loader> train;
  std::unique_ptr<Loader> test{}, validation{};  // optional
};

}  // namespace ddp
