// Looks for a data set among whatever the user has put into --data_dir.
#pragma once

#include "app/data/formats/format.h"

namespace ddp {

// The data sets in these folders and archives, or some levels below them.
std::vector<Match> search_within(const std::vector<File>& entries, const ReadOptions& options);

// Says what was found instead, and what is expected.
std::string nothing_recognised(const File& data_dir, const std::vector<File>& entries);

// Whether there is any file in it, however deep.
bool holds_anything(const File& entry);

}  // namespace ddp
