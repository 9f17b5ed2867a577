#include "engine/train/image_loader.h"

#include <libdeflate.h>

#include "engine/core/error.h"
#include "engine/train/sampler.h"

namespace ddp {
namespace {

int bytes_of(ImageShape shape) { return shape.channels * shape.height * shape.width; }

template <class T>
std::shared_ptr<const T> shared_array(std::vector<T> values) {
  const auto owner = std::make_shared<const std::vector<T>>(std::move(values));
  return {owner, owner->data()};
}

}  // namespace

Images labelled_images(const std::string& name, ImageShape shape, std::vector<uint8_t> pixels,
                       std::vector<int32_t> labels, int classes) {
  const size_t count = pixels.size() / bytes_of(shape);
  if (count != labels.size())
    throw bad_input("{} has {} images, but {} labels.", name, count, labels.size());
  for (const int32_t label : labels) {
    if (label < 0 || label >= classes)
      throw bad_input("{} has the label {}, but the model has {} classes.", name, label, classes);
  }
  return {.shape = shape,
          .count = static_cast<int>(count),
          .pixels = shared_array(std::move(pixels)),
          .labels = shared_array(std::move(labels))};
}

std::function<Loaders(Backend&)> image_loaders(const Images& train, const Images& test) {
  const auto text = [](ImageShape shape) {
    return fmt::format("{}x{}x{}", shape.channels, shape.height, shape.width);
  };
  if (text(train.shape) != text(test.shape)) {
    throw bad_input("the training images are of {}, but the test images of {}.", text(train.shape),
                    text(test.shape));
  }
  const size_t count = train.count;
  const uint32_t of_pixels = libdeflate_crc32(0, train.pixels.get(), count * bytes_of(train.shape));
  const uint32_t crc = libdeflate_crc32(of_pixels, train.labels.get(), count * sizeof(int32_t));
  return [=](Backend& backend) {
    return Loaders{.train = std::make_unique<ImageLoader>(backend, train),
                   .test = std::make_unique<ImageLoader>(backend, test),
                   .checksum = fmt::format("{:08x}", crc)};
  };
}

ImageLoader::ImageLoader(Backend& backend, const Images& images)
    : ImageLoader(backend, images, file_order(images.count)) {
  pixels_ = backend.place(images.pixels, static_cast<size_t>(images.count) * samples_.features);
  samples_.inputs = static_cast<const uint8_t*>(pixels_.get());
}

ImageLoader::ImageLoader(Backend& backend, const Images& images, std::vector<int32_t> members)
    : backend_(backend), labels_(backend.place(images.labels, images.count * sizeof(int32_t))) {
  std::vector<Affine> affine(images.shape.channels);
  affine_ = backend.make<Affine>(affine.size());
  for (size_t c = 0; c < affine.size(); ++c) {
    const double mean = images.mean[c % images.mean.size()];
    const double std = images.std[c % images.std.size()];
    affine[c] = {static_cast<float>(1 / (255 * std)), static_cast<float>(-mean / std)};
  }
  backend.upload(affine_.get(), affine.data(), affine.size() * sizeof(Affine));
  samples_ = {.labels = static_cast<const int32_t*>(labels_.get()),
              .features = bytes_of(images.shape),
              .affine = affine_.get()};
  if (const std::vector<float>& weights = images.class_weights; !weights.empty()) {
    class_weights_ = backend.place(shared_array(weights), weights.size() * sizeof(float));
    samples_.class_weights = static_cast<const float*>(class_weights_.get());
  }
  take(std::move(members));
}

std::unique_ptr<Loader> ImageLoader::part(std::vector<int32_t> members) const {
  auto loader = std::make_unique<ImageLoader>(*this);
  loader->take(std::move(members));
  return loader;
}

void ImageLoader::take(std::vector<int32_t> members) {
  members_ = std::move(members);
  order_ = backend_.make<int32_t>(members_.size());
  samples_.order = samples_.slots = order_.get();
  samples_.count = static_cast<int>(members_.size());
  backend_.upload(order_.get(), members_.data(), members_.size() * sizeof(int32_t));
}

void ImageLoader::shuffle(uint64_t seed, int64_t epoch) {
  set_order(shuffled_order(count(), seed, epoch));
}

void ImageLoader::set_order(std::vector<int32_t> order) {
  for (int32_t& sample : order) sample = members_[sample];
  backend_.upload(order_.get(), order.data(), order.size() * sizeof(int32_t));
}

}  // namespace ddp
