#pragma once

#include "app/job/job.h"
#include "engine/launch/stop.h"

namespace ddp {

// Runs any command but launch on this rank.
void run_command(World& world, const Request& request, TimeLimit time_limit);

// Calls the command that the job asks for.
void run_job(World& world, const Job& job, TimeLimit time_limit);

// For `check`, this takes one step and writes nothing.
void train(World& world, const Job& job, TimeLimit time_limit);

// For train(), on rank 0. Refuses a --trace, or a file beside the model, that would replace
// another. Returns the run's folder, or null for a trial.
OutputFolder* claim_outputs(const Job& job);

// Saves the files that timm or transformers wants beside the model.
void save_files(OutputFolder& folder, const Job& job, bool is_finished);

// Returns what rank 0 prints.
std::string eval(World& world, const Job& job);

// On rank 0 alone. It prints as it goes, and throws at the end if any file was bad.
void predict(const Job& job);

// To stdout, and throws if that fails.
void print_result(std::string_view text);

void tokenize(World& world, const Job& job);

// Is this cluster set up right? It tries all that it can before it fails. It resolves the job
// itself, since a job that cannot be resolved is one finding among others.
void check_cluster(World& world, const Request& request, TimeLimit time_limit);

// Starts this node's ranks, passes signals on to them, and returns the status of the first that
// fails, as a shell would give it.
int launch_ranks(const Request& request, const Environment& environment);

}  // namespace ddp
