#pragma once

#include <fstream>
#include <random>

#include "fuzz/packing.h"
#include "support/scratch.h"

namespace ddp {

// Noisy PNGs of several sizes, as CLASS/NUMBER.png, whose class shows in the brightest channel.
inline Members toy_photos(const std::string& folder, int count, int classes = 3) {
  std::mt19937 random(count);
  Members photos;
  for (int i = 0; i < count; ++i) {
    const int label = i * classes / count;
    Image image{3, 9 + i % 5, 14 - i % 7};
    for (size_t k = 0; k < 3 * image.area(); ++k) {
      image.pixels.push_back(random() % 156 +
                             (static_cast<int>(k / image.area()) == label % 3 ? 100 : 0));
    }
    photos.emplace_back(fmt::format("{}{}/{}.png", folder, label, i), png_of(image));
  }
  return photos;
}

inline void write_members(const fs::path& folder, const Members& members) {
  for (const auto& [name, content] : members) {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name, std::ios::binary) << content;
  }
}

}  // namespace ddp
