// The steps of the `train` command: one of the first two prepares a workload, and the third runs
// it.
#pragma once

#include "setup/device.h"
#include "setup/resume.h"

namespace ddp {

// `saved` is --init's model, if any.
void train_on_images(World& world, Options options, TimeLimit time_limit, RunStart& start,
                     SavedModel saved);
void train_on_text(World& world, Options options, TimeLimit time_limit, RunStart& start,
                   SavedModel saved);

// All that a run needs to know of its kind of data.
struct Workload {
  const Task& task;
  Run& run;
  int largest_global_batch;
  std::function<void(Model&)> load_init;  // on rank 0
  // These are for all ranks, of which rank 0 has the folder.
  std::function<Loaders(const Replica&, RunFolder*)> prepare;
  std::function<void(const Replica&, RunFolder*)> finish = [](const Replica&, RunFolder*) {};
};

void train(World& world, const Options& options, TimeLimit time_limit, RunStart& start,
           const Workload& work);

}  // namespace ddp
