// A training step on made-up data, which every rank takes by itself.
#pragma once

#include "tasks/classification.h"

namespace ddp {

constexpr int kTrialBatch = 64;

// Rounding alone stays well below this.
constexpr double kTrialTolerance = 1e-5;

Classification trial_task();

struct TrialStep {
  double difference;  // the largest, from the weights that the plain CPU backend gets
  double seconds;
};

TrialStep take_trial_step(Backend& backend, Model& model);

}  // namespace ddp
