#pragma once

#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

// What a folder holds, in natural order, without what is hidden. Empty if it cannot be read.
std::vector<fs::path> entries_of(const fs::path& folder);

// The folders in it that have a PNG or JPEG file somewhere below them.
std::vector<fs::path> class_folders(const fs::path& folder);

bool has_picture_suffix(const fs::path& file);

// Each has a folder of pictures for each class. `test` may be empty.
Splits read_picture_folders(const fs::path& train, const fs::path& test,
                            const ReadOptions& options);

// Each image of it at another size.
Dataset resized(const Dataset& data, int height, int width);

}  // namespace ddp
