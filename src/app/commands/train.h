// The steps of the `train` command: one of the first two prepares a workload, and the third runs
// it.
#pragma once

#include "app/job/engine_config.h"
#include "app/job/idle_flags.h"
#include "app/job/resume.h"

namespace ddp {

// `saved` is --init's model, if any.
void train_on_images(World& world, Options options, TimeLimit time_limit, RunStart& start,
                     SavedModel saved);
void train_on_text(World& world, Options options, TimeLimit time_limit, RunStart& start,
                   SavedModel saved);

// All that a run needs to know of its kind of data.
struct Workload {
  const Task& task;
  RunRecord& record;
  int64_t samples;  // of one pass over the training set
  int largest_global_batch;
  JobFacts facts;                         // of the data
  std::function<void(Model&)> load_init;  // on rank 0
  std::function<Loaders(const Replica&)> prepare;
  std::map<std::string, std::string> files{};  // by their names, to lie beside the final model
  std::function<void(const Replica&)> finish = [](const Replica&) {};
};

void train(World& world, const Options& options, TimeLimit time_limit, RunStart& start,
           const Workload& work);

}  // namespace ddp
