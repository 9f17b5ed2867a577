// Which folders are splits, and which are classes. An archive may stand for any of them.
#pragma once

#include <map>

#include "app/data/formats/named_files.h"

namespace ddp {

inline bool is_image_file(const File& file) { return !file.is_folder() && is_image(file.name()); }

// Empty for a folder that may not be read. If that folder is the data's, the error comes later.
std::vector<File> readable_entries(const File& folder);

// An archive counts as a folder, unless its unpacked copy lies beside it.
std::vector<File> folders_in(const File& folder);
std::vector<File> folders_among(std::vector<File> entries);

// Looks at most `depth` folders further down.
bool has_images(const File& folder, int depth = kMostDepth);

// An archive is a class if it holds just images, perhaps in one folder.
bool is_class(const File& entry);
bool has_classes(const File& folder, int least = 1);

struct SplitFolders {
  std::map<Split, File> splits;
  std::vector<File> others{};  // folders beside them
  bool is_unwrapped = false;   // a split lies deeper than its folder, as in train/train/cat
};

SplitFolders find_splits(const File& place);

}  // namespace ddp
