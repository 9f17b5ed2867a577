#pragma once

#include "data/formats/format.h"

namespace ddp {

// A pair of IDX files, of any element type. Their first bytes tell whether they are gzipped.
Dataset read_idx(const File& images, const File& labels);

}  // namespace ddp
