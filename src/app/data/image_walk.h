#pragma once

#include <functional>

#include "app/data/file.h"
#include "engine/core/error.h"

namespace ddp {

struct ImageVisitor {
  std::function<void(const std::string& path)> image;
  // Gets each hidden folder, and each visible file that has no image's suffix.
  std::function<void(const File& file)> ignored = [](const File& /*file*/) {};
  std::function<void(const Error& error)> bad_folder = [](const Error& /*error*/) {};
};

// Visits each of these files, and the images below each of these folders in natural order. It keeps
// only the listings of the folders that it is in.
void walk_images(const std::vector<std::string>& paths, const ImageVisitor& visit);

}  // namespace ddp
