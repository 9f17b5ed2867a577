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

  // Whether that has mostly waited for files, and not decoded them.
  bool waits_for_files() const { return reading_seconds_ > decoding_seconds_; }

 private:
  Image decode(int sample, const std::function<Box(int, int)>& choose);

  Dataset data_;
  Augmentation augmentation_;
  std::atomic<double> reading_seconds_ = 0;
  std::atomic<double> decoding_seconds_ = 0;
  std::atomic_flag told_of_colour_;
  std::atomic_flag told_of_depth_;
};

// What a set of files is brought to where the user leaves it open, going by a hundred of them.
Preprocessing preprocessing_for(const Dataset& files, const ReadOptions& options);

}  // namespace ddp
