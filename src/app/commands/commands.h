#pragma once

#include "app/output/formats.h"
#include "app/settings/settings.h"
#include "engine/dist/world.h"
#include "engine/launch/stop.h"

namespace ddp {

// Runs any command but launch on this rank.
void run_command(World& world, Options options, TimeLimit time_limit);

// The `check` command: is this cluster set up right? It tries all that it can before it fails.
void check_cluster(World& world, const Options& options, TimeLimit time_limit);

// The `predict` command, on this process alone. Returns what it prints.
std::string predict(Options options, SavedModel saved);

// The same for a model of text, and its `eval` command.
std::string fill_masks(Options options, SavedModel saved);
std::string evaluate_on_text(World& world, Options options, SavedModel saved);

// The `tokenize` command, which is rank 0's work.
void tokenize(World& world, Options options);

// The `launch` command: starts this node's ranks, passes signals on to them, and returns the status
// of the first that fails, as a shell would give it.
int launch_ranks(Options options, const Environment& environment);

// The `train` command, from the settings to the last step. `options` gets the model's description.
void run_training(World& world, Options& options, TimeLimit time_limit);

}  // namespace ddp
