// Names what could be data and is left out, whatever the format.
#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// Remarks on all else that lies in the folders and archives between `data_dir` and the `sources`.
// `place` is where the data set is.
std::vector<std::string> name_unused(const fs::path& data_dir, const std::vector<File>& sources,
                                     const File& place);

// Adds a remark if an archive has other members with the names of those that were read.
void name_repeated(Contents& contents);

}  // namespace ddp
