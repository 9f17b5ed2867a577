// From a format's samples to images in memory, on all the process's CPUs.
#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// Gives each split the pixels of its files, all of one size, scale and number of channels. Returns
// the scale, as Splits has it; or nothing, if they do not fit in memory.
std::optional<int> decode_files(Contents& contents, const ReadOptions& options);

// Each of its images, preprocessed.
Dataset converted(const Dataset& data, const Preprocessing& to);

// Decodes each file of a streamed set, and refuses all that are bad.
void check_files(const Splits& data);

// Data may take half of the job's memory.
bool fits_in_memory(Contents& contents, int64_t features);

}  // namespace ddp
