#pragma once

#include "engine/train/task.h"

namespace ddp {

// Labelled images on the host.
struct Images {
  ImageShape shape;
  int count = 0;
  std::shared_ptr<const uint8_t> pixels{};  // (count, channels, height, width)
  std::shared_ptr<const int32_t> labels{};

  // The model gets (pixel / 255 - mean) / std. Each has one number, or one for each channel.
  std::vector<double> mean{0.5};
  std::vector<double> std{0.5};

  std::vector<float> class_weights{};  // optional: for a task that weighs its samples
};

// Refuses labels that are not one for each image, or not below `classes`. `name` is for that error.
Images labelled_images(const std::string& name, ImageShape shape, std::vector<uint8_t> pixels,
                       std::vector<int32_t> labels, int classes);

// Keeps all of a data set's images in backend memory, as bytes.
class ImageLoader : public Loader {
 public:
  ImageLoader(Backend& backend, const Images& images);

  // Of some of the whole set's samples, which stay where they are.
  std::unique_ptr<Loader> part(std::vector<int32_t> members) const;

  const Samples& samples() const override { return samples_; }
  void shuffle(uint64_t seed, int64_t epoch) override;

 protected:
  // A permutation of 0 to count() - 1.
  virtual void set_order(std::vector<int32_t> order);

  // With all but the pixels.
  ImageLoader(Backend& backend, const Images& images, std::vector<int32_t> members);

  std::vector<int32_t> members_;  // by their numbers in the file
  Samples samples_;

 private:
  void take(std::vector<int32_t> members);

  Backend& backend_;
  std::shared_ptr<const void> pixels_;
  std::shared_ptr<const void> labels_;
  std::shared_ptr<Affine> affine_;
  std::shared_ptr<const void> class_weights_;
  std::shared_ptr<int32_t> order_;
};

// For a TrainingSetup. Refuses test images of another shape.
std::function<Loaders(Backend&)> image_loaders(const Images& train, const Images& test);

}  // namespace ddp
