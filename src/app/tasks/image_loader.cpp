#include "app/tasks/image_loader.h"

#include "engine/train/sampler.h"

namespace ddp {

ImageLoader::ImageLoader(Backend& backend, const Dataset& data, const ModelDescription& description)
    : ImageLoader(backend, data, description, file_order(data.count)) {
  pixels_ = backend.place(data.pixels, data.pixel_count());
  samples_.inputs = static_cast<const uint8_t*>(pixels_.get());
}

ImageLoader::ImageLoader(Backend& backend, const Dataset& data, const ModelDescription& description,
                         std::vector<int32_t> members)
    : backend_(backend), labels_(backend.place(data.labels, data.count * sizeof(int32_t))) {
  const std::vector<int> input = data.input();
  std::vector<Affine> affine(input[0]);
  affine_ = backend.make<Affine>(affine.size());
  for (size_t c = 0; c < affine.size(); ++c) {
    const double mean = description.mean[c % description.mean.size()];
    const double std = description.std[c % description.std.size()];
    affine[c] = {static_cast<float>(1 / (255 * std)), static_cast<float>(-mean / std)};
  }
  backend.upload(affine_.get(), affine.data(), affine.size() * sizeof(Affine));
  samples_ = {.labels = static_cast<const int32_t*>(labels_.get()),
              .features = input[0] * input[1] * input[2],
              .affine = affine_.get()};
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
  samples_.order = samples_.places = order_.get();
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
