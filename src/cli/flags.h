// Every flag: its name, its range, its help, and the option that it sets.
#pragma once

#include <CLI/CLI.hpp>

#include "cli/options.h"

namespace ddp {

constexpr const char* kLaunchGroup = "For launch";

void add_flags(CLI::App& app, Options& options);

// Only those with which a rank finds the others.
void add_rendezvous_flags(CLI::App& app, Options& options);

}  // namespace ddp
