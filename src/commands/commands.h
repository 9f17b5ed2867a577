#pragma once

#include "dist/stop.h"
#include "dist/world.h"
#include "nn/model.h"
#include "settings.h"

namespace ddp {

// Runs train, eval, predict, download or check on this rank.
void run_command(World& world, const Options& options, TimeLimit time_limit);

// The `check` command: is this cluster set up right? It tries all that it can before it fails.
void check_cluster(World& world, const Options& options);

// The `predict` command, on this process alone. Returns what it prints.
std::string predict(const Options& options, const std::function<void(Model&)>& load_weights);

// The `launch` command: starts this node's ranks, passes signals on to them, and returns the status
// of the first that fails, as a shell would give it.
int launch_ranks(Options options, const Environment& environment);

// The `train` command, from the settings to the last step.
void run_training(World& world, Options options, TimeLimit time_limit);

}  // namespace ddp
