#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/core/files.h"

namespace ddp {

struct Image {
  int channels = 1;
  int height = 0;
  int width = 0;
  std::vector<uint8_t> pixels{};  // (channels, height, width)

  size_t area() const { return static_cast<size_t>(height) * width; }
};

struct Box {
  int top;
  int left;
  int height;
  int width;
};

// Upright, and with one channel if it has no colour. What is transparent becomes white. Of more
// than 8 bits, `full_scale` becomes 255; if that is 0, the most that 8 or 16 bits hold, whichever
// it needs.
Image read_image(const fs::path& path, int full_scale = 0);

// From one channel to three, or back by their brightness.
Image with_channels(Image image, int channels);

// Bilinear, over all the pixels that a new one covers, as Pillow and torchvision do it.
Image resized(Image image, int height, int width);

// Refuses an image that is not as large as the one named `first`.
void require_one_size(const std::string& name, const Image& image, const std::string& first,
                      int height, int width);

// Of three channels in colour, and else of the first.
std::string png_of(const Image& image);

}  // namespace ddp
