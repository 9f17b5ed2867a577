#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "app/data/file_list.h"
#include "app/data/preprocessing.h"

namespace ddp {

constexpr int64_t kMostFeatures = 1 << 24;  // channels x height x width
constexpr int kMostClasses = 1 << 20;

// Refuses the file `name`, which is safe to print, if its images have over kMostFeatures values.
void require_few_features(double features, const std::string& name);

inline bool is_class_number(double label) {
  return label >= 0 && label < kMostClasses && label == static_cast<int32_t>(label);
}

// Labelled images on the host, read-only.
struct Dataset {
  std::shared_ptr<const uint8_t> pixels{};  // (count, channels, height, width)
  std::shared_ptr<const int32_t> labels{};  // (count)
  int count = 0;
  int height = 0;
  int width = 0;
  int classes = 0;  // the highest label + 1
  int channels = 1;
  bool from_fractions = false;  // its file had pixels from 0 to 1

  // A streamed set's images are yet to be preprocessed. If they lie in files, it has no pixels.
  bool is_streamed = false;
  Preprocessing preprocessing{};
  FileList files{};

  std::vector<float> class_weights{};  // optional

  // Channels, height and width, as the model gets them.
  std::vector<int> input() const {
    if (!is_streamed) return {channels, height, width};
    return {preprocessing.channels, preprocessing.height, preprocessing.width};
  }

  int features() const { return channels * height * width; }
  size_t pixel_count() const { return static_cast<size_t>(count) * features(); }
  const uint8_t* image(size_t i) const { return pixels.get() + i * features(); }
  Image copy_of_image(size_t i) const {
    return {channels, height, width, {image(i), image(i + 1)}};
  }
  std::span<const int32_t> all_labels() const { return {labels.get(), static_cast<size_t>(count)}; }

  // Both also set `count` and `classes`.
  void set_labels(std::vector<int32_t> values);
  Dataset subset(const std::vector<int32_t>& members) const;

  // Returns the new pixels, zeroed, to be filled.
  uint8_t* allocate_pixels();
};

// In order of preference, for a folder that holds data sets of several formats.
enum class Format { idx, cifar, csv, npz, webdataset, image_folder };

struct Splits {
  Dataset train{};
  Dataset test{};                          // empty if the files have none with labels
  std::vector<std::string> class_names{};  // empty where the labels are numbers
  std::vector<std::string> remarks{};      // on how the files were read, for the user

  Dataset validation{};             // empty unless the files have one beside the test set
  int full_scale = 0;               // of images with more than 8 bits: the value that became 255
  bool is_users_own = false;        // and not the data set that --dataset names
  bool was_read_otherwise = false;  // version 0.3.0 may have got other samples from these files
  uint32_t listing = 0;  // a checksum of the labels and the files' names, whether streamed or not
  Format format = Format::idx;
  bool is_stand_in = false;  // for a data set that `check` does not download

  std::vector<std::string> test_files{};  // for a report, on the rank that has read them

  bool holds_out_test_set = false;
  std::string training_digests{};             // see data/hold_out.h
  std::string trained_test_sample{};          // a test sample that the model was trained on
  std::vector<int32_t> validation_samples{};  // of `train`, unless --val-split goes by position

  int classes() const { return std::max({train.classes, validation.classes, test.classes}); }
};

// What the user says of the files.
struct ReadOptions {
  std::vector<int> image_size{};  // height and width, or empty
  std::string label_column{};
  std::string subset{};
  bool testing = false;                 // for `eval`, which needs no training set
  bool scores_all = false;              // of data that has no test set
  std::string class_order = "natural";  // of folders
  int channels = 0;                     // that the model takes; 0 leaves them to the files
  int full_scale = 0;                   // that the model was trained with; 0 leaves it to the files
  double crop_pct = 0;
  bool is_bicubic = false;
  bool stream = false;  // although the images would fit in memory
  bool holds_out_by_position = false;
  double val_split = 0;
  uint64_t seed = 0;         // of that split
  std::string trained_on{};  // the digests of the model that is to be tested

  // The arguments are the images' own shape, which stays where these options do not set one.
  Preprocessing preprocessing(int own_channels, int own_height, int own_width) const {
    const bool resizes = !image_size.empty();
    return {.channels = own_channels,
            .height = resizes ? image_size[0] : own_height,
            .width = resizes ? image_size[1] : own_width,
            .crop_pct = crop_pct,
            .is_bicubic = is_bicubic,
            .full_scale = full_scale,
            .any_size = resizes};
  }
};

// Turns a file's numbers into bytes: whole ones from 0 to 255 as they are, and fractions from 0 to
// 1 times 255.
class PixelBuffer {
 public:
  explicit PixelBuffer(size_t capacity);

  // An error's message continues "it has".
  void add(double value);

  void give_to(Dataset& data) const;

 private:
  std::shared_ptr<uint8_t> bytes_;
  size_t size_ = 0;
  double largest_ = 0;
  bool fractions_ = false;
};

}  // namespace ddp
