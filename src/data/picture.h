// One image, as a PNG or JPEG file holds it.
#pragma once

#include <cstdint>
#include <vector>

#include "util/files.h"

namespace ddp {

struct Picture {
  int channels = 1;
  int height = 0;
  int width = 0;
  std::vector<uint8_t> pixels{};  // (channels, height, width)

  size_t area() const { return static_cast<size_t>(height) * width; }
};

// Upright, and with one channel if it has no colour. What is transparent becomes white.
Picture read_picture(const fs::path& path);

// From one channel to three, or back by their brightness.
Picture with_channels(Picture picture, int channels);

// Bilinear, over all the pixels that a new one covers, as Pillow and torchvision do it.
Picture resized(Picture picture, int height, int width);

// Of three channels in colour, and else of the first.
std::string png_of(const Picture& picture);

}  // namespace ddp
