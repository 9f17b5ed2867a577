// From the command line to what the user asks for. `arguments` leaves out the program's name.
#pragma once

#include "app/settings/settings.h"

namespace ddp {

Request parse_command_line(std::vector<std::string> arguments);

// For arguments that parse_command_line() refuses: only what this rank needs to find the others, so
// that all can fail together.
Request parse_rendezvous_flags(std::vector<std::string> arguments);

// What --version prints: the backends, the GPUs in sight, and the libraries.
std::string version_text();

}  // namespace ddp
