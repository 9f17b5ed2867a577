#pragma once

#include <vector>

#include "data/catalogue.h"
#include "util/files.h"

namespace ddp {

// Fetches each of `names` from the first of the entry's mirrors that sends the right checksum;
// nothing else reaches the folder. If none does, the error lists why, mirror by mirror.
void download(const CatalogueEntry& entry, const std::vector<std::string>& names,
              const fs::path& folder);

std::string hex_digest(const std::string& algorithm, std::string_view bytes);

}  // namespace ddp
