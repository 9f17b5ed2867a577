#pragma once

#include "app/data/formats/folder_layout.h"

namespace ddp {

// The images of each split's classes, with their labels, and remarks on what is left out.
Contents list_images(const SplitFolders& layout, const ReadOptions& options);

}  // namespace ddp
