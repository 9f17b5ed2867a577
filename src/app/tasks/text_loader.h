#pragma once

#include "app/data/text/masking.h"
#include "app/tasks/stream_loader.h"
#include "engine/dist/world.h"

namespace ddp {

// Worker threads make this rank's samples ahead of the step, and the next few batches of them are
// kept in backend memory.
class TextLoader final : public Loader {
 public:
  // For training, where a step's samples follow from its number, and never run out.
  static constexpr int kEndless = INT_MAX;

  // Makes the sample at a position. A worker may outlive the loader, so this must own all it uses.
  using Make = std::function<TextSample(int64_t)>;

  TextLoader(World& world, Backend& backend, Make make, int count, int tokens, int padding_id,
             const StreamPlan& plan);

  const Samples& samples() const override { return samples_; }
  bool load(int position, int count, int64_t step) override;
  void finish_loading() override;
  int capacity() const override { return samples_.period; }
  std::string advice() const override;

 private:
  void start(int64_t first_sequence_number);
  void pack(const TextSample& sample, int masked_in_batch, int32_t* to) const;

  World& world_;
  Backend& backend_;
  Make make_;
  int tokens_;
  int padding_id_;
  StreamPlan plan_;
  int own_per_batch_;  // this rank's samples, which sequence numbers count through all batches
  int batches_;        // in backend memory
  std::shared_ptr<int32_t> slot_table_, packed_;
  Samples samples_;
  std::vector<TextSample> ring_;
  std::optional<Prefetcher> prefetcher_;
  int64_t first_batch_ = 0, end_batch_ = 0;  // of the load under way
  int first_slot_ = 0;                       // where in backend memory they go
};

}  // namespace ddp
