#pragma once

#include "engine/core/error.h"

namespace ddp {

// The engine's advice, in terms of this program's flags and commands.
Wording flag_wording();

}  // namespace ddp
