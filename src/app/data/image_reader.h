#pragma once

#include <atomic>

#include "app/data/augmentation.h"
#include "app/data/dataset.h"

namespace ddp {

// Gives a data set's images as a model takes them, to any thread, and decodes those of a streamed
// set as they are asked for.
class ImageReader {
 public:
  explicit ImageReader(Dataset data, Augmentation augmentation = {})
      : data_(std::move(data)), augmentation_(augmentation) {}

  // Throws, with its name, for a file that cannot be used.
  Image read(int sample, int64_t step = 0);

  // Whether read() has spent longer on waiting for files than on decoding them.
  bool waits_for_files() const { return reading_seconds_ > decoding_seconds_; }

  // How many images one core prepares in a second, going by those so far.
  double images_per_core_second() const { return static_cast<double>(images_) / core_seconds_; }

 private:
  Image decode(int sample, const ChoosePart& choose);

  Dataset data_;
  Augmentation augmentation_;
  std::atomic<double> reading_seconds_ = 0;
  std::atomic<double> decoding_seconds_ = 0;
  std::atomic<double> core_seconds_ = 0;
  std::atomic<int64_t> images_ = 0;
  std::atomic_flag warned_of_colour_;
  std::atomic_flag warned_of_depth_;
};

}  // namespace ddp
