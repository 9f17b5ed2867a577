#pragma once

#include "ops/update.h"
#include "settings.h"

namespace ddp {

// A recipe in a backend's terms.
UpdateRule update_rule_of(const Recipe& recipe);

// Gives the global batch its default for a training set of `count` samples, and refuses a recipe
// that would leave nothing to train or to validate on.
void settle_global_batch(Recipe& recipe, int ranks, int count);

// What a recipe, with its global batch settled, makes of that set.
struct RunPlan {
  RunPlan(const Recipe& recipe, int count);

  // Those that its epochs and max_steps allow.
  int64_t steps_of(const Recipe& recipe) const;

  int held_out;       // for validation
  int epoch_samples;  // without those held out or dropped
  int epoch_steps;
  Schedule schedule;
};

}  // namespace ddp
