// Tells from the names in a folder what data set it holds.
#pragma once

#include <array>

#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

constexpr std::array<std::string_view, 4> kIdxNames{
    "train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte"};

struct DataFiles {
  enum Kind { idx, cifar, csv, pictures, none };  // where there are several, the first is taken
  Kind kind = none;
  fs::path place{};
  // idx: as kIdxNames, and empty where one is missing. csv and pictures: for training and testing.
  std::vector<fs::path> paths{};
  bool complete = true;
  std::vector<std::string> subsets{};  // its name; or several, if the user has yet to pick one
};

// By its name.
bool is_for_testing(const fs::path& path);

// `place` may also be an archive or a table.
DataFiles look_into(const fs::path& place, const ReadOptions& options);

// A file or folder there that seems to be data, though look_into() found none. Empty if there is
// none.
fs::path lookalike_in(const fs::path& place);

}  // namespace ddp
