// From a format's samples to images in memory, on all the process's CPUs.
#pragma once

#include "data/formats/format.h"

namespace ddp {

// Gives each split the pixels of its files, all of one size, scale and number of channels. Returns
// the scale, as Splits has it.
int decode_files(Contents& contents, const ReadOptions& options);

// Each image of it at another size, or with other channels.
Dataset converted(const Dataset& data, int channels, int height, int width);

}  // namespace ddp
