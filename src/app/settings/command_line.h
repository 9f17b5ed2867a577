// From the command line to the settings. `arguments` leaves out the program's name.
#pragma once

#include "app/settings/settings.h"

namespace ddp {

Options parse_options(std::vector<std::string> arguments);

// Of arguments that parse_options() refuses, what this rank needs to find the others and tell them.
Options parse_rendezvous_flags(std::vector<std::string> arguments);

// What --version prints: the backends, the GPUs in sight, and the libraries.
std::string version_text();

}  // namespace ddp
