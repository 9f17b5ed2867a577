#pragma once

#include <algorithm>
#include <cstring>

#include "app/data/image_reader.h"
#include "app/data/prefetcher.h"
#include "app/tasks/images_of.h"
#include "app/util/data_memory.h"
#include "engine/core/log.h"
#include "engine/launch/host.h"
#include "engine/launch/rendezvous.h"
#include "engine/train/sampler.h"

namespace ddp {

struct StreamPlan {
  int rank = 0;
  int ranks = 1;
  int global_batch_size = 1;
  int workers = 1;
  int most_workers = 1;        // for this rank's cores
  double timeout = 300;        // seconds that one file may take
  bool with_partners = false;  // mixing needs each sample's partner too
  Augmentation augmentation{};
  int chunk_size = 1;  // see rank_of_sample()
};

// Gives up on a file that has taken longer than the plan allows.
inline void require_progress(const Prefetcher& prefetcher, const StreamPlan& plan,
                             const std::string& file) {
  if (prefetcher.stalled_seconds() <= plan.timeout) return;
  throw failure(
      "the file system has stalled: {} has waited {:.0f} s for {}. No rank is lost. Check that "
      "mount, or copy the data to the node's own disk.",
      host_name(), prefetcher.stalled_seconds(), file);
}

// Keeps only this rank's next few batches, in a ring that worker threads fill ahead of the step.
class StreamLoader final : public ImageLoader {
 public:
  StreamLoader(Backend& backend, const Dataset& data, const ModelDescription& description,
               std::vector<int32_t> members, const StreamPlan& plan)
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

  bool load(int position, int count, int64_t step) override {
    if (!prefetcher_ || position != next_position_) start(position, step);
    const int64_t end = sequence_number_at(position + count);
    prefetcher_->allow(
        std::min(sequence_number_at(position) + ring_slots_, std::ssize(*sequence_)));
    if (!wait(end)) return false;
    send(end);
    ring_->finish();
    send(prefetcher_->wait(end, 0));  // these are copied while the steps run
    next_position_ += count;
    return true;
  }

  int capacity() const override { return capacity_; }

  std::string advice(double samples_per_second) const override {
    if (reader_->waits_for_files()) {
      return "The file system is slow: copy the data to each node's own disk, or " +
             (plan_.workers == plan_.most_workers
                  ? fmt::format(
                        "give each rank more CPUs: {} workers are the most for those it has",
                        plan_.workers)
                  : fmt::format("raise --num-workers from {}", plan_.workers));
    }
    const double wanted = samples_per_second * static_cast<double>(sequence_->size()) / count();
    const double of_a_core = reader_->images_per_core_second();
    return fmt::format(
        "Decoding is slow: a core gives {:.0f} images a second, and a rank's steps could take "
        "{:.0f}. Give each rank {} for that, with as many --num-workers (now {}), or store smaller "
        "JPEGs",
        of_a_core, wanted, count_of(std::llround(std::ceil(wanted / of_a_core)), "core"),
        plan_.workers);
  }

 private:
  // One of this rank's images of an epoch. Its index in `sequence_` is its sequence number.
  struct Entry {
    int32_t position;  // in the epoch
    int32_t sample;    // in the data set
  };

  void set_order(std::vector<int32_t> order) override {
    prefetcher_.reset();
    // A copy, since a stalled worker may keep the old one.
    sequence_ = std::make_shared<std::vector<Entry>>(*sequence_);
    for (Entry& entry : *sequence_) entry.sample = members_[order[entry.position]];
    ImageLoader::set_order(std::move(order));
  }

  int64_t sequence_number_at(int position) const {
    return std::ranges::lower_bound(*sequence_, position, {}, &Entry::position) -
           sequence_->begin();
  }

  void start(int position, int64_t step) {
    prefetcher_.reset();
    ring_->finish();
    next_position_ = position;
    const auto make = [=, this, sequence = sequence_, reader = reader_,
                       batch = plan_.global_batch_size](int64_t i) {
      const Entry entry = (*sequence)[i];
      return [this, i,
              image = reader->read(entry.sample, step + (entry.position - position) / batch)] {
        std::memcpy(ring_->host.get() + i % ring_slots_ * samples_.features, image.pixels.data(),
                    samples_.features);
      };
    };
    sent_ = sequence_number_at(position);
    prefetcher_.emplace(plan_.workers, sent_, make);
  }

  // This rank's heartbeat goes on meanwhile, so the others do not take it for lost.
  bool wait(int64_t end) {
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

  void send(int64_t end) {
    while (sent_ < end) {
      const int64_t count = std::min(end - sent_, ring_slots_ - sent_ % ring_slots_);
      ring_->send(sent_ % ring_slots_ * samples_.features, count * samples_.features);
      sent_ += count;
    }
  }

  StreamPlan plan_;
  FileList files_;
  std::shared_ptr<ImageReader> reader_;
  std::shared_ptr<std::vector<Entry>> sequence_ = std::make_shared<std::vector<Entry>>();
  int capacity_;
  int64_t ring_slots_;
  std::shared_ptr<int32_t> slot_table_;  // the ring's slot for each position
  std::unique_ptr<Feed> ring_;
  std::optional<Prefetcher> prefetcher_;
  int next_position_ = 0;
  int64_t sent_ = 0;  // the first sequence number that is not yet on its way to the device
};

}  // namespace ddp
