#include "tasks/image_loader.h"

#include "data/sampler.h"

namespace ddp {

ImageLoader::ImageLoader(Backend& backend, const Dataset& data, const ModelDescription& description)
    : backend_(backend),
      pixels_(backend.place(data.pixels, data.pixel_count())),
      labels_(backend.place(data.labels, data.count * sizeof(int32_t))),
      affine_(backend.make<Affine>(data.channels)) {
  std::vector<Affine> affine(data.channels);
  for (size_t c = 0; c < affine.size(); ++c) {
    const double mean = description.mean[c % description.mean.size()];
    const double std = description.std[c % description.std.size()];
    affine[c] = {static_cast<float>(1 / (255 * std)), static_cast<float>(-mean / std)};
  }
  backend.upload(affine_.get(), affine.data(), affine.size() * sizeof(Affine));
  samples_ = {.inputs = static_cast<const uint8_t*>(pixels_.get()),
              .labels = static_cast<const int32_t*>(labels_.get()),
              .features = data.features(),
              .affine = affine_.get()};
  take(file_order(data.count));
}

std::unique_ptr<Loader> ImageLoader::split_off(int count, uint64_t seed) {
  Partition parts = hold_out(count, samples_.count, seed);
  auto held_out = std::make_unique<ImageLoader>(*this);
  held_out->take(std::move(parts.validation));
  take(std::move(parts.train));
  return held_out;
}

void ImageLoader::take(std::vector<int32_t> members) {
  members_ = std::move(members);
  order_ = backend_.make<int32_t>(members_.size());
  samples_.order = samples_.places = order_.get();
  samples_.count = static_cast<int>(members_.size());
  set_order(file_order(samples_.count));
}

void ImageLoader::set_order(std::vector<int32_t> order) {
  for (int32_t& sample : order) sample = members_[sample];
  backend_.upload(order_.get(), order.data(), order.size() * sizeof(int32_t));
}

}  // namespace ddp
