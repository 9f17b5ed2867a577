#pragma once

#include <string>

namespace ddp {

// What --version prints: the backends, the GPUs in sight, and the libraries.
std::string version_text();

}  // namespace ddp
