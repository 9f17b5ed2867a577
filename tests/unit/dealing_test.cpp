#include "engine/train/dealing.h"

#include <gmock/gmock.h>

#include "engine/train/sampler.h"
#include "engine/train/stragglers.h"

namespace ddp {
namespace {

int uneven_length(int index) { return 5 + Random(1, Purpose::shuffle, 0).below(index, 508); }

TEST(Dealing, GivesEachSampleToOneRankAndEachRankItsCount) {
  for (const auto& [batch, ranks] : {std::pair(1, 1), {2, 5}, {17, 3}, {100, 37}}) {
    std::vector<int> all;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<int> own = deal_by_length({batch, rank, ranks, 4}, uneven_length);
      EXPECT_EQ(std::ssize(own), rank_batch_size(batch, rank, ranks));
      all.insert(all.end(), own.begin(), own.end());
    }
    std::ranges::sort(all);
    EXPECT_EQ(all, file_order(batch));
  }
}

TEST(Dealing, EvensOutTheTokensOfAllMicroBatchesWithTheLongestFirst) {
  std::vector<int> tokens;
  for (int rank = 0; rank < 4; ++rank) {
    std::vector<int> own = deal_by_length({256, rank, 4, 16}, uneven_length);
    std::ranges::transform(own, own.begin(), uneven_length);
    for (auto first = own.begin(); first != own.end(); first += 16) {
      EXPECT_TRUE(std::is_sorted(first, first + 16, std::greater()));
      tokens.push_back(std::accumulate(first, first + 16, 0));
    }
  }
  EXPECT_LT(std::ranges::max(tokens), 1.03 * std::ranges::min(tokens));
}

TEST(Stragglers, AreHeldOnlyAgainstRanksWithAsMuchWork) {
  EXPECT_EQ(usual_seconds(2, {1, 1, 2}, {100, 100, 200}), 2);
  EXPECT_EQ(usual_seconds(2, {1, 1, 2}, {100, 100, 105}), 1);
}

}  // namespace
}  // namespace ddp
