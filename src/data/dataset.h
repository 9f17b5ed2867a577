#pragma once

#include <cstdint>
#include <memory>

namespace ddp {

// Labelled images on the host, read-only.
struct Dataset {
  std::shared_ptr<const uint8_t> pixels;  // (count, channels, height, width)
  std::shared_ptr<const int32_t> labels;  // (count)
  int count = 0;
  int height = 0;
  int width = 0;
  int classes = 0;  // the highest label + 1
  int channels = 1;

  int features() const { return channels * height * width; }
  size_t pixel_count() const { return static_cast<size_t>(count) * features(); }
};

struct Splits {
  Dataset train;
  Dataset test;
};

}  // namespace ddp
