#include "app/tasks/stream_loader.h"

#include <algorithm>
#include <cstring>

#include "app/util/data_memory.h"
#include "engine/core/log.h"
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
    : ImageLoader(backend, images_of(data, description), std::move(members)),
      plan_(plan),
      files_(data.files),
      reader_(std::make_shared<ImageReader>(data, plan.augmentation)) {
  // A third of the ring is trained on, while a third is copied to the device and a third decoded.
  constexpr int64_t kBytesAtOnce = 1 << 20;
  const int batch = std::min(plan.global_batch_size, count());
  plan_.global_batch_size = batch;
  const int64_t own_per_batch = int64_t{rank_batch_size(batch, 0, plan.ranks, plan.chunk_size)} *
                                (plan.with_partners && plan.ranks > 1 ? 2 : 1);
  const int64_t batches =
      std::clamp<int64_t>(kBytesAtOnce / (own_per_batch * samples_.features), 1, 64);
  capacity_ = static_cast<int>(std::min<int64_t>(batches * batch, count()));
  ring_slots_ = 3 * batches * own_per_batch;
  require_memory(static_cast<double>(ring_slots_) * samples_.features,
                 "the three batches that are loaded ahead");
  ring_ = backend.make_feed(ring_slots_ * samples_.features);

  std::vector<int32_t> slots(count());
  for (int position = 0; position < count(); ++position) {
    const int within = position % batch;
    const int partner = std::min(batch, count() - (position - within)) - 1 - within;
    const auto is_own = [&](int index) {
      return rank_of_sample(index, plan.ranks, plan.chunk_size) == plan.rank;
    };
    if (!is_own(within) && !(plan.with_partners && is_own(partner))) continue;
    slots[position] = static_cast<int32_t>(std::ssize(*sequence_) % ring_slots_);
    sequence_->push_back({position, members_[position]});
  }
  slot_table_ = backend.make<int32_t>(slots.size());
  backend.upload(slot_table_.get(), slots.data(), slots.size() * sizeof(int32_t));
  samples_.slots = slot_table_.get();
  samples_.inputs = ring_->device.get();
}

void StreamLoader::set_order(std::vector<int32_t> order) {
  prefetcher_.reset();
  sequence_ =
      std::make_shared<std::vector<Entry>>(*sequence_);  // a stalled worker may keep the old
  for (Entry& entry : *sequence_) entry.sample = members_[order[entry.position]];
  ImageLoader::set_order(std::move(order));
}

int64_t StreamLoader::sequence_number_at(int position) const {
  return std::ranges::lower_bound(*sequence_, position, {}, &Entry::position) - sequence_->begin();
}

void StreamLoader::start(int position, int64_t step) {
  prefetcher_.reset();
  ring_->finish();
  next_position_ = position;
  const auto make = [=, this, sequence = sequence_, reader = reader_,
                     batch = plan_.global_batch_size](int64_t i) {
    const Entry entry = (*sequence)[i];
    return
        [this, i, image = reader->read(entry.sample, step + (entry.position - position) / batch)] {
          std::memcpy(ring_->host.get() + i % ring_slots_ * samples_.features, image.pixels.data(),
                      samples_.features);
        };
  };
  sent_ = sequence_number_at(position);
  prefetcher_.emplace(plan_.workers, sent_, make);
}

bool StreamLoader::load(int position, int count, int64_t step) {
  if (!prefetcher_ || position != next_position_) start(position, step);
  const int64_t end = sequence_number_at(position + count);
  prefetcher_->allow(std::min(sequence_number_at(position) + ring_slots_, std::ssize(*sequence_)));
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
  const int64_t pending = prefetcher_->wait(end, 1);
  if (pending >= end || !files_.entries) return pending >= end;
  const std::string file = files_.shown((*sequence_)[pending].sample);
  if (before <= kQuietWait && prefetcher_->stalled_seconds() > kQuietWait) {
    note("rank {} on {} is alive, and waiting for the file system to give it {}", plan_.rank,
         host_name(), file);
  }
  require_progress(*prefetcher_, plan_, file);
  return false;
}

void StreamLoader::send(int64_t end) {
  while (sent_ < end) {
    const int64_t count = std::min(end - sent_, ring_slots_ - sent_ % ring_slots_);
    ring_->send(sent_ % ring_slots_ * samples_.features, count * samples_.features);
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
  if (reader_->waits_for_files()) {
    return fmt::format(
        "The file system is slow: copy the data to each node's own disk, or raise --num-workers "
        "from {}",
        plan_.workers);
  }
  return fmt::format(
      "Decoding is slow: give each rank more CPUs, with as many --num-workers (now {}), or store "
      "smaller JPEGs",
      plan_.workers);
}

}  // namespace ddp
