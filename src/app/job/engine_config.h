// The settings in the engine's terms.
#pragma once

#include "app/output/formats.h"
#include "engine/train/device.h"

namespace ddp {

UpdateRule update_rule_of(const Recipe& recipe);

// Gives the global batch its default for a training set of `count` samples, and refuses a recipe
// that would leave nothing to train on.
void settle_global_batch(Recipe& recipe, int ranks, int count);

// `record` has the run's description and recipe, and `options` the rest.
TrainConfig train_config(const Options& options, const RunRecord& record);

// On all ranks together. Refuses a --precision that the device lacks.
Device open_device(World& world, const Options& options, const Task& task, int largest_batch);

}  // namespace ddp
