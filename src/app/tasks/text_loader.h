#pragma once

#include <mutex>

#include "app/data/text/masking.h"
#include "app/ops/text.h"
#include "app/tasks/stream_loader.h"
#include "engine/train/dealing.h"
#include "engine/train/replica.h"

namespace ddp {

// Which samples of each global batch are this rank's, for the workers that make them.
class Dealer {
 public:
  using LengthAt = std::function<int(int64_t position)>;

  Dealer(const Deal& deal, LengthAt length_at) : deal_(deal), length_at_(std::move(length_at)) {}

  // The index in that global batch of this rank's n-th sample.
  int index_of(int64_t batch, int n) {
    const std::shared_ptr<Hand> hand = hand_of(batch);
    std::call_once(hand->is_dealt, [&] {
      hand->indices = deal_by_length(
          deal_, [&](int index) { return length_at_(batch * deal_.global_batch_size + index); });
    });
    return hand->indices[n];
  }

 private:
  static constexpr size_t kKept = 16;  // workers are seldom more batches apart

  struct Hand {
    std::once_flag is_dealt;
    std::vector<int> indices;
  };

  std::shared_ptr<Hand> hand_of(int64_t batch) {
    const std::scoped_lock lock(mutex_);
    if (hands_.size() > kKept) hands_.erase(hands_.begin());
    return hands_.try_emplace(batch, std::make_shared<Hand>()).first->second;
  }

  Deal deal_;
  LengthAt length_at_;
  std::mutex mutex_;
  std::map<int64_t, std::shared_ptr<Hand>> hands_;
};

// Worker threads make this rank's samples ahead of the step, and the next few batches of them are
// kept in backend memory.
class TextLoader final : public Loader {
 public:
  // For training, where a step's samples follow from its number, and never run out.
  static constexpr int kEndless = INT_MAX;

  // Makes the sample at a position. A worker may outlive the loader, so this must own all it uses.
  using Make = std::function<TextSample(int64_t)>;

  // Without a dealer, the ranks take turns at the samples.
  TextLoader(const Replica& replica, Make make, std::shared_ptr<Dealer> dealer, int count,
             int tokens, int padding_id, const StreamPlan& plan)
      : world_(replica.world),
        backend_(replica.backend),
        micro_batch_size_(replica.model.micro_batch_size()),
        make_(std::move(make)),
        dealer_(std::move(dealer)),
        tokens_(tokens),
        padding_id_(padding_id),
        plan_(plan),
        own_per_batch_(
            rank_batch_size(plan.global_batch_size, plan.rank, plan.ranks, plan.chunk_size)) {
    const int batch = plan.global_batch_size;
    const int numbers = GatherText::kFields + 2 * tokens;  // of a sample
    const int64_t largest_share =
        int64_t{rank_batch_size(batch, 0, plan.ranks, plan.chunk_size)} * numbers;
    batches_ = static_cast<int>(std::clamp<int64_t>((1 << 18) / largest_share, 1, 64));
    ring_.resize(size_t{2} * batches_ * own_per_batch_);

    std::vector<int32_t> slots(size_t{1} * batches_ * batch);
    for (int position = 0, slot = 0; position < std::ssize(slots); ++position) {
      if (rank_of_sample(position % batch, plan.ranks, plan.chunk_size) == plan.rank)
        slots[position] = slot++;
    }
    slot_table_ = backend_.make<int32_t>(slots.size());
    backend_.upload(slot_table_.get(), slots.data(), slots.size() * sizeof(int32_t));
    if (dealer_) indices_ = backend_.make<int32_t>(slots.size());
    lengths_.resize(slots.size());
    step_tokens_.resize(batches_);
    records_ = backend_.make<int32_t>(batches_ * largest_share);
    samples_ = {.inputs = reinterpret_cast<const uint8_t*>(records_.get()),
                .slots = slot_table_.get(),
                .count = count,
                .features = numbers * static_cast<int>(sizeof(int32_t)),
                .period = static_cast<int>(slots.size()),
                .indices = indices_.get()};
  }

  const Samples& samples() const override { return samples_; }

  bool load(int position, int count, int64_t step) override {
    const int batch = plan_.global_batch_size;
    const int64_t first = samples_.count == kEndless ? step : position / batch;
    if (!prefetcher_ || first != first_batch_) start(first * own_per_batch_);
    first_batch_ = first;
    end_batch_ = first + (count - 1) / batch + 1;
    first_slot_ = position / batch % batches_;
    prefetcher_->allow(first * own_per_batch_ + std::ssize(ring_));
    if (prefetcher_->wait(end_batch_ * own_per_batch_, 1) >= end_batch_ * own_per_batch_)
      return true;
    require_progress(*prefetcher_, plan_, "the corpus");
    return false;
  }

  void finish_loading() override {
    const std::vector<double> counts = count_over_ranks();
    for (int64_t batch = 0; batch < end_batch_ - first_batch_; ++batch) {
      const std::span own =
          std::span(counts).subspan(batch * counts_of_a_batch(), counts_of_a_batch());
      const int64_t slot = (first_slot_ + batch) % batches_;
      step_tokens_[slot] = {static_cast<int64_t>(own[kTokens]),
                            static_cast<int>(std::ranges::max(own.subspan(kMostOfRanks)))};
      if (own_per_batch_ > 0) upload(first_batch_ + batch, slot, static_cast<int>(own[kMasked]));
    }
    first_batch_ = end_batch_;
  }

  int tokens_at(int position) const override { return lengths_[position % samples_.period]; }
  StepTokens tokens_of_step(int position) const override {
    return step_tokens_[position / plan_.global_batch_size % batches_];
  }

  int capacity() const override { return samples_.period; }

  std::string advice(double /*samples_per_second*/) const override {
    return fmt::format("Copy the corpus to each node's own disk, or raise --num-workers from {}",
                       plan_.workers);
  }

 private:
  struct Made {
    TextSample sample;
    int index = 0;  // in its global batch
  };

  // What the ranks add up about a global batch. From kMostOfRanks on, each rank has an entry: the
  // tokens of its largest micro-batch.
  enum Count { kMasked, kTokens, kMostOfRanks };
  size_t counts_of_a_batch() const { return kMostOfRanks + plan_.ranks; }

  // Where the ranks take turns, the index in the global batch of this rank's n-th sample.
  static int turn_of(const StreamPlan& plan, int n) {
    return (n / plan.chunk_size * plan.ranks + plan.rank) * plan.chunk_size + n % plan.chunk_size;
  }

  static int masked_in(const TextSample& sample) {
    return static_cast<int>(
        std::ranges::count_if(sample.labels, [](int32_t label) { return label >= 0; }));
  }

  const Made& made(int64_t batch, int n) const {
    return ring_[(batch * own_per_batch_ + n) % ring_.size()];
  }

  void start(int64_t first_sequence_number) {
    prefetcher_.reset();
    const int64_t limit = count() == kEndless ? INT64_MAX : count();
    const auto make_own = [this, limit, make = make_, dealer = dealer_, plan = plan_,
                           own = own_per_batch_](int64_t sequence_number) {
      const int64_t batch = sequence_number / own;
      const auto n = static_cast<int>(sequence_number % own);
      const int index = dealer ? dealer->index_of(batch, n) : turn_of(plan, n);
      const int64_t position = batch * plan.global_batch_size + index;
      return [this, sequence_number, index,
              sample = position < limit ? make(position) : TextSample()] {
        ring_[sequence_number % ring_.size()] = {sample, index};
      };
    };
    prefetcher_.emplace(plan_.workers, first_sequence_number, make_own);
  }

  // For training: the loss is a mean over the global batch's masked tokens, and all ranks must
  // agree on their packed rows.
  std::vector<double> count_over_ranks() const {
    std::vector<double> counts((end_batch_ - first_batch_) * counts_of_a_batch());
    if (count() != kEndless) return counts;
    for (int64_t batch = first_batch_; batch < end_batch_; ++batch) {
      double* own = &counts[(batch - first_batch_) * counts_of_a_batch()];
      double in_micro_batch = 0;
      for (int n = 0; n < own_per_batch_; ++n) {
        const TextSample& sample = made(batch, n).sample;
        const auto tokens = static_cast<double>(sample.ids.size());
        in_micro_batch = tokens + (n % micro_batch_size_ == 0 ? 0 : in_micro_batch);
        own[kMasked] += masked_in(sample);
        own[kTokens] += tokens;
        own[kMostOfRanks + plan_.rank] = std::max(own[kMostOfRanks + plan_.rank], in_micro_batch);
      }
    }
    world_.all_reduce(counts);
    return counts;
  }

  void upload(int64_t batch, int64_t slot, int masked_in_batch) {
    const size_t numbers = samples_.features / sizeof(int32_t);
    const int64_t first = slot * plan_.global_batch_size;
    std::vector<int32_t> records(numbers * own_per_batch_);
    std::vector<int32_t> indices(plan_.global_batch_size);
    for (int n = 0; n < own_per_batch_; ++n) {
      const auto& [sample, index] = made(batch, n);
      write_record(sample, masked_in_batch, &records[n * numbers]);
      indices[turn_of(plan_, n)] = index;
      lengths_[first + turn_of(plan_, n)] = static_cast<int>(sample.ids.size());
    }
    backend_.upload(records_.get() + slot * records.size(), records.data(),
                    records.size() * sizeof(int32_t));
    if (indices_)
      backend_.upload(indices_.get() + first, indices.data(), indices.size() * sizeof(int32_t));
  }

  void write_record(const TextSample& sample, int masked_in_batch, int32_t* to) const {
    to[GatherText::kLength] = static_cast<int32_t>(sample.ids.size());
    to[GatherText::kFirstSegment] = sample.first_segment;
    to[GatherText::kIsSwapped] = sample.is_swapped ? 1 : 0;
    to[GatherText::kMasked] = masked_in(sample);
    to[GatherText::kMaskedInGlobalBatch] = masked_in_batch;
    int32_t* ids = to + GatherText::kFields;
    int32_t* labels = ids + tokens_;
    std::fill(std::ranges::copy(sample.ids, ids).out, labels, padding_id_);
    std::fill(std::ranges::copy(sample.labels, labels).out, labels + tokens_, TextSample::kNoLabel);
  }

  World& world_;
  Backend& backend_;
  int micro_batch_size_;
  Make make_;
  std::shared_ptr<Dealer> dealer_;
  int tokens_;
  int padding_id_;
  StreamPlan plan_;
  int own_per_batch_;  // this rank's samples, which sequence numbers count through all batches
  int batches_;        // in backend memory
  std::shared_ptr<int32_t> slot_table_, indices_, records_;
  std::vector<int> lengths_;             // by position, as the slots
  std::vector<StepTokens> step_tokens_;  // of each batch in backend memory
  Samples samples_;
  std::vector<Made> ring_;
  std::optional<Prefetcher> prefetcher_;
  int64_t first_batch_ = 0, end_batch_ = 0;  // of the load under way
  int first_slot_ = 0;                       // where in backend memory they go
};

}  // namespace ddp
