// From a format's samples to images in memory, on all the process's CPUs.
#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// Gives each split the pixels of its files, all of one size, scale and number of channels. Returns
// the value for Splits::full_scale, or nothing if the images do not fit in memory.
std::optional<int> decode_files(Contents& contents, const ReadOptions& options);

// A copy in which each image is preprocessed.
Dataset converted(const Dataset& data, const Preprocessing& to);

// Decodes each file of a streamed set, and refuses all that are bad.
void check_files(const Splits& data);

// Whether all the images, at that size, take at most half of the job's memory.
bool fits_in_memory(Contents& contents, int64_t features);

}  // namespace ddp
