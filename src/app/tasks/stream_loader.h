#pragma once

#include "app/data/image_reader.h"
#include "app/data/prefetcher.h"
#include "app/tasks/images_of.h"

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
void require_progress(const Prefetcher& prefetcher, const StreamPlan& plan,
                      const std::string& file);

// Keeps only this rank's next few batches, in a ring that worker threads fill ahead of the step.
class StreamLoader final : public ImageLoader {
 public:
  StreamLoader(Backend& backend, const Dataset& data, const ModelDescription& description,
               std::vector<int32_t> members, const StreamPlan& plan);

  bool load(int position, int count, int64_t step) override;
  int capacity() const override { return capacity_; }
  std::string advice() const override;

 private:
  // One of this rank's images of an epoch. Its index in `sequence_` is its sequence number.
  struct Entry {
    int32_t position;  // in the epoch
    int32_t sample;    // in the data set
  };

  void set_order(std::vector<int32_t> order) override;
  int64_t sequence_number_at(int position) const;
  void start(int position, int64_t step);
  bool wait(int64_t end);
  void send(int64_t end);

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
