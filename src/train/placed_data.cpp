#include "train/placed_data.h"

#include "data/sampler.h"

namespace ddp {

PlacedData::PlacedData(Backend& backend, const Dataset& data, const ModelDescription& description)
    : backend_(backend),
      pixels_(backend.place(data.pixels, data.pixel_count())),
      labels_(backend.place(data.labels, data.count * sizeof(int32_t))),
      affine_(backend.make<Affine>(data.channels)) {
  std::vector<Affine> affine(data.channels);
  for (size_t c = 0; c < affine.size(); ++c) {
    const double mean = description.mean[c % description.mean.size()];
    const double deviation = description.deviation[c % description.deviation.size()];
    affine[c] = {static_cast<float>(1 / (255 * deviation)), static_cast<float>(-mean / deviation)};
  }
  backend.upload(affine_.get(), affine.data(), affine.size() * sizeof(Affine));
  samples_ = {.pixels = static_cast<const uint8_t*>(pixels_.get()),
              .labels = static_cast<const int32_t*>(labels_.get()),
              .features = data.features(),
              .scale = affine[0].scale,
              .shift = affine[0].shift,
              .affine = affine_.get()};
  take(file_order(data.count));
}

PlacedData PlacedData::split_off(int count, uint64_t seed) {
  Partition parts = hold_out(count, samples_.count, seed);
  PlacedData held_out = *this;
  held_out.take(std::move(parts.validation));
  take(std::move(parts.train));
  return held_out;
}

void PlacedData::take(std::vector<int32_t> members) {
  members_ = std::move(members);
  order_ = backend_.make<int32_t>(members_.size());
  samples_.order = order_.get();
  samples_.count = static_cast<int>(members_.size());
  set_order(file_order(samples_.count));
}

void PlacedData::set_order(std::vector<int32_t> order) {
  for (int32_t& sample : order) sample = members_[sample];
  backend_.upload(order_.get(), order.data(), order.size() * sizeof(int32_t));
}

}  // namespace ddp
