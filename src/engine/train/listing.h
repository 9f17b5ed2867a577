#pragma once

#include "engine/train/device.h"

namespace ddp {

// One step as this rank's device would run it, after fusion. A line has an operation, the shapes
// that it reads and writes, its form, its bytes and its FLOPs. The last has the totals and the
// memory. The device's config must only list. All ranks call this together.
std::string list_step(Device& device);

}  // namespace ddp
