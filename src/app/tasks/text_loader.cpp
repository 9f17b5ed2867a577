#include "app/tasks/text_loader.h"

#include "engine/train/sampler.h"

namespace ddp {

TextLoader::TextLoader(World& world, Backend& backend, Make make, int count, int tokens,
                       int padding_id, const StreamPlan& plan)
    : world_(world),
      backend_(backend),
      make_(std::move(make)),
      tokens_(tokens),
      padding_id_(padding_id),
      plan_(plan),
      own_(rank_batch_size(plan.global_batch_size, plan.rank, plan.ranks, plan.dealt)) {
  const int batch = plan.global_batch_size;
  const int numbers = GatherText::kFields + 2 * tokens;  // of a sample
  const int64_t of_rank_0 = int64_t{rank_batch_size(batch, 0, plan.ranks, plan.dealt)} * numbers;
  batches_ = static_cast<int>(std::clamp<int64_t>((1 << 18) / of_rank_0, 1, 64));
  ring_.resize(size_t{2} * batches_ * own_);

  std::vector<int32_t> places(size_t{1} * batches_ * batch);
  for (int position = 0, place = 0; position < std::ssize(places); ++position) {
    if (rank_of_sample(position % batch, plan.ranks, plan.dealt) == plan.rank)
      places[position] = place++;
  }
  places_ = backend.make<int32_t>(places.size());
  backend.upload(places_.get(), places.data(), places.size() * sizeof(int32_t));
  packed_ = backend.make<int32_t>(batches_ * of_rank_0);
  samples_ = {.inputs = reinterpret_cast<const uint8_t*>(packed_.get()),
              .places = places_.get(),
              .count = count,
              .features = numbers * static_cast<int>(sizeof(int32_t)),
              .period = static_cast<int>(places.size())};
}

void TextLoader::start(int64_t first_turn) {
  prefetcher_.reset();
  const int64_t limit = count() == kEndless ? INT64_MAX : count();
  prefetcher_.emplace(plan_.workers, first_turn,
                      [this, limit, make = make_, plan = plan_, own = own_](int64_t turn) {
                        const int64_t n = turn % own;
                        const int64_t number =
                            turn / own * plan.global_batch_size +
                            (n / plan.dealt * plan.ranks + plan.rank) * plan.dealt + n % plan.dealt;
                        return [this, turn, sample = number < limit ? make(number) : TextSample()] {
                          ring_[turn % ring_.size()] = sample;
                        };
                      });
}

bool TextLoader::load(int position, int count, int64_t step) {
  const int batch = plan_.global_batch_size;
  const int64_t first = samples_.count == kEndless ? step : position / batch;
  if (!prefetcher_ || first != first_batch_) start(first * own_);
  first_batch_ = first;
  end_batch_ = first + (count - 1) / batch + 1;
  first_slot_ = position / batch % batches_;
  prefetcher_->allow(first * own_ + std::ssize(ring_));
  if (prefetcher_->wait(end_batch_ * own_, 1) >= end_batch_ * own_) return true;
  require_progress(*prefetcher_, plan_, "the corpus");
  return false;
}

// The loss is a mean over the global batch's masked tokens, of which a rank knows only its own.
void TextLoader::finish_loading() {
  const auto sample_of = [&](int64_t batch, int n) -> const TextSample& {
    return ring_[((first_batch_ + batch) * own_ + n) % ring_.size()];
  };
  std::vector<double> masked(end_batch_ - first_batch_);
  if (count() == kEndless) {
    for (size_t i = 0; i < masked.size() * own_; ++i) {
      masked[i / own_] += static_cast<double>(std::ranges::count_if(
          sample_of(i / own_, i % own_).labels, [](int32_t label) { return label >= 0; }));
    }
    world_.all_reduce(masked);
  }
  const size_t numbers = samples_.features / sizeof(int32_t);
  std::vector<int32_t> packed(numbers * own_);
  for (size_t batch = 0; own_ > 0 && batch < masked.size(); ++batch) {
    for (int n = 0; n < own_; ++n)
      pack(sample_of(batch, n), static_cast<int>(masked[batch]), &packed[n * numbers]);
    backend_.upload(packed_.get() + (first_slot_ + batch) % batches_ * packed.size(), packed.data(),
                    packed.size() * sizeof(int32_t));
  }
  first_batch_ = end_batch_;
}

void TextLoader::pack(const TextSample& sample, int masked_in_batch, int32_t* to) const {
  to[GatherText::kLength] = static_cast<int32_t>(sample.ids.size());
  to[GatherText::kFirstSegment] = sample.first_segment;
  to[GatherText::kIsSwapped] = sample.is_swapped ? 1 : 0;
  to[GatherText::kMaskedInGlobalBatch] = masked_in_batch;
  int32_t* ids = to + GatherText::kFields;
  int32_t* labels = ids + tokens_;
  std::fill(std::ranges::copy(sample.ids, ids).out, labels, padding_id_);
  std::fill(std::ranges::copy(sample.labels, labels).out, labels + tokens_, TextSample::kNoLabel);
}

std::string TextLoader::advice() const {
  return fmt::format("Copy the corpus to each node's own disk, or raise --num-workers from {}",
                     plan_.workers);
}

}  // namespace ddp
