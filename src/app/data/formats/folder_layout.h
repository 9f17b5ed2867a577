// Which folders are splits, and which are classes. An archive may stand for any of them.
#pragma once

#include <map>

#include "app/data/formats/named_files.h"

namespace ddp {

inline bool is_image_file(const File& file) { return !file.is_folder() && is_image(file.name()); }

// Nothing, for a folder that may not be read: it need not be the data's. If it is, listing says so.
std::vector<File> glance_into(const File& folder);

// With the archives that have not been unpacked beside themselves.
std::vector<File> folders_in(const File& folder);
std::vector<File> folders_among(std::vector<File> entries);

// At most `depth` folders further down.
bool has_images(const File& folder, int depth = kMostDepth);

// An archive is a class if it holds just images, perhaps in one folder.
bool is_class(const File& entry);
bool has_classes(const File& folder, int least = 1);

struct SplitFolders {
  std::map<Split, File> splits;
  std::vector<File> others;  // folders beside them
  bool is_unwrapped = false;
};

SplitFolders find_splits(const File& place);

}  // namespace ddp
