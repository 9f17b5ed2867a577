// A job in the engine's terms: its settings, its first weights and its data.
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

// Gives the model the weights of --init or --checkpoint, whose file it then closes, or else random
// ones. A run that resumes gets its weights later, from its checkpoint. All ranks call it together.
void load_first_weights(const Job& job, const Replica& replica);

// These two choose how a data set reaches the backend, on all ranks together. This is for a run.
Loaders make_loaders(const Replica& replica, const Job& job);

// For eval and predict; or for a run on text, its corpus's test part, which is null if it is empty.
std::unique_ptr<Loader> make_test_loader(const Replica& replica, const Job& job);

}  // namespace ddp
