#include "engine/train/dealing.h"

#include <set>

#include "engine/train/sampler.h"

namespace ddp {
namespace {

struct DealtSample {
  int index, length;
};
using Hand = std::vector<DealtSample>;

// The samples come longest first, and each goes to the hand with the fewest tokens that has room.
std::vector<Hand> deal_hands(const Hand& samples, const std::vector<int>& sizes) {
  std::vector<Hand> hands(sizes.size());
  std::set<std::pair<int64_t, size_t>> with_room;  // their tokens and numbers
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 0) with_room.emplace(0, i);
  }
  for (const DealtSample sample : samples) {
    const auto [tokens, i] = with_room.extract(with_room.begin()).value();
    hands[i].push_back(sample);
    if (std::ssize(hands[i]) < sizes[i]) with_room.emplace(tokens + sample.length, i);
  }
  return hands;
}

}  // namespace

std::vector<int> deal_by_length(const Deal& deal, const std::function<int(int)>& length_of) {
  const int first_rank = deal.rank - deal.rank % kRanksThatDealTogether;
  Hand samples;
  std::vector<int> sizes(std::min(kRanksThatDealTogether, deal.ranks - first_rank));
  for (int i = 0; i < std::ssize(sizes); ++i) {
    sizes[i] = rank_batch_size(deal.global_batch_size, first_rank + i, deal.ranks);
    for (int index = first_rank + i; index < deal.global_batch_size; index += deal.ranks)
      samples.push_back({index, length_of(index)});
  }
  std::ranges::stable_sort(samples, std::greater(), &DealtSample::length);
  const Hand own = deal_hands(samples, sizes)[deal.rank - first_rank];

  sizes.clear();
  for (auto left = static_cast<int>(own.size()); left > 0; left -= deal.micro_batch_size)
    sizes.push_back(std::min(left, deal.micro_batch_size));
  std::vector<int> indices;
  for (const Hand& micro_batch : deal_hands(own, sizes))
    std::ranges::transform(micro_batch, std::back_inserter(indices), &DealtSample::index);
  return indices;
}

}  // namespace ddp
