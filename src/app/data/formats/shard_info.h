// timm's _info.json, which lists and counts the shards of each split.
#pragma once

#include "app/data/file.h"

namespace ddp {

struct SplitInfo {
  std::string name;
  std::vector<std::string> filenames{};
  std::vector<int64_t> shard_lengths{};  // one for each of those, or none
  std::optional<int64_t> num_samples{};
  std::string alt_label{};
};

// `text` is that of `file`. Empty if it has no splits, as another tool's info.json may not.
std::vector<SplitInfo> parse_shard_info(std::string_view text, const File& file);

}  // namespace ddp
