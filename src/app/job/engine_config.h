// The settings in the engine's terms.
#pragma once

#include "app/job/job.h"
#include "engine/train/device.h"

namespace ddp {

UpdateRule update_rule_of(const Recipe& recipe);

StepConfig step_config(const Settings& settings);

// `record` is the job's, with what only the device has shown.
TrainConfig train_config(const Job& job, const RunRecord& record);

// On all ranks together. Refuses a --precision that the device lacks.
Device open_device(World& world, const Job& job);

}  // namespace ddp
