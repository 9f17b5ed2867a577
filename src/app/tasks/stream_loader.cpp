#include "app/tasks/stream_loader.h"

#include <algorithm>
#include <cstring>

#include "engine/core/log.h"
#include "engine/core/memory.h"
#include "engine/launch/host.h"
#include "engine/launch/rendezvous.h"
#include "engine/train/sampler.h"

namespace ddp {

void require_progress(const Prefetcher& prefetcher, const StreamPlan& plan,
                      const std::string& file) {
  if (prefetcher.stalled_seconds() <= plan.timeout) return;
  throw failure(
      "the file system has stalled: {} has waited {:.0f} s for {}. No rank is lost. Check that "
      "mount, or copy the data to the node's own disk.",
      host_name(), prefetcher.stalled_seconds(), file);
}

StreamLoader::StreamLoader(Backend& backend, const Dataset& data,
                           const ModelDescription& description, std::vector<int32_t> members,
                           const StreamPlan& plan)
    : ImageLoader(backend, data, description, std::move(members)),
      plan_(plan),
      files_(data.files),
      reader_(std::make_shared<ImageReader>(data, plan.augmentation)) {
  // A third of the ring is trained on, while a third is copied to the device and a third decoded.
  constexpr int64_t kBytesAtOnce = 1 << 20;
  const int batch = plan_.global_batch_size = std::min(plan.global_batch_size, count());
  const int64_t own = int64_t{rank_batch_size(batch, 0, plan.ranks, plan.dealt)} *
                      (plan.with_partners && plan.ranks > 1 ? 2 : 1);
  const int64_t batches = std::clamp<int64_t>(kBytesAtOnce / (own * samples_.features), 1, 64);
  capacity_ = static_cast<int>(std::min<int64_t>(batches * batch, count()));
  slots_ = 3 * batches * own;
  require_memory(static_cast<double>(slots_) * samples_.features,
                 "the three batches that are loaded ahead");
  ring_ = backend.make_feed(slots_ * samples_.features);

  std::vector<int32_t> places(count());
  for (int position = 0; position < count(); ++position) {
    const int within = position % batch;
    const int partner = std::min(batch, count() - (position - within)) - 1 - within;
    const auto is_own = [&](int place) {
      return rank_of_sample(place, plan.ranks, plan.dealt) == plan.rank;
    };
    if (!is_own(within) && !(plan.with_partners && is_own(partner))) continue;
    places[position] = static_cast<int32_t>(std::ssize(*turns_) % slots_);
    turns_->push_back({position, members_[position]});
  }
  places_ = backend.make<int32_t>(places.size());
  backend.upload(places_.get(), places.data(), places.size() * sizeof(int32_t));
  samples_.places = places_.get();
  samples_.inputs = ring_->device.get();
}

void StreamLoader::set_order(std::vector<int32_t> order) {
  prefetcher_.reset();
  turns_ = std::make_shared<std::vector<Turn>>(*turns_);  // a stalled worker may keep the old
  for (Turn& turn : *turns_) turn.sample = members_[order[turn.position]];
  ImageLoader::set_order(std::move(order));
}

int64_t StreamLoader::first_turn_from(int position) const {
  return std::ranges::lower_bound(*turns_, position, {}, &Turn::position) - turns_->begin();
}

void StreamLoader::start(int position, int64_t step) {
  prefetcher_.reset();
  ring_->finish();
  const auto make = [=, this, turns = turns_, reader = reader_,
                     batch = plan_.global_batch_size](int64_t i) {
    const Turn turn = (*turns)[i];
    return [this, i, image = reader->read(turn.sample, step + (turn.position - position) / batch)] {
      std::memcpy(ring_->host.get() + i % slots_ * samples_.features, image.pixels.data(),
                  samples_.features);
    };
  };
  sent_ = first_turn_from(position);
  prefetcher_.emplace(plan_.workers, sent_, make);
}

bool StreamLoader::load(int position, int count, int64_t step) {
  if (!prefetcher_ || position != next_position_) start(next_position_ = position, step);
  const int64_t end = first_turn_from(position + count);
  prefetcher_->allow(std::min(first_turn_from(position) + slots_, std::ssize(*turns_)));
  if (!wait(end)) return false;
  send(end);
  ring_->finish();
  send(prefetcher_->wait(end, 0));  // these are copied while the steps run
  next_position_ += count;
  return true;
}

// This rank's heartbeat goes on meanwhile, so the others do not take it for lost.
bool StreamLoader::wait(int64_t end) {
  const double before = prefetcher_->stalled_seconds();
  const int64_t open = prefetcher_->wait(end, 1);
  if (open >= end || !files_.entries) return open >= end;
  const std::string file = files_.shown((*turns_)[open].sample);
  if (before <= kQuietWait && prefetcher_->stalled_seconds() > kQuietWait) {
    note("rank {} on {} is alive, and waiting for the file system to give it {}", plan_.rank,
         host_name(), file);
  }
  require_progress(*prefetcher_, plan_, file);
  return false;
}

void StreamLoader::send(int64_t end) {
  while (sent_ < end) {
    const int64_t count = std::min(end - sent_, slots_ - sent_ % slots_);
    ring_->send(sent_ % slots_ * samples_.features, count * samples_.features);
    sent_ += count;
  }
}

std::string StreamLoader::advice() const {
  if (plan_.workers == plan_.most_workers) {
    return fmt::format("{}, or give each rank more CPUs: {} workers are the most for those it has",
                       reader_->waits_for_files()
                           ? "The file system is slow: copy the data to each node's own disk"
                           : "Decoding is slow: store smaller JPEGs",
                       plan_.workers);
  }
  return fmt::format(reader_->waits_for_files()
                         ? fmt::runtime("The file system is slow: copy the data to each node's own "
                                        "disk, or raise --num-workers from {}")
                         : fmt::runtime("Decoding is slow: give each rank more CPUs, with as many "
                                        "--num-workers (now {}), or store smaller JPEGs"),
                     plan_.workers);
}

}  // namespace ddp
