#include "engine/train/sampler.h"

#include <gmock/gmock.h>

#include <map>

namespace ddp {
namespace {

TEST(Sampler, AnEpochIsAPermutationThatSeedAndEpochDecide) {
  for (const int count : {0, 1, 2, 1001}) {
    std::vector<int32_t> order = shuffled_order(count, 3, 4);
    std::sort(order.begin(), order.end());
    EXPECT_EQ(order, file_order(count));
  }
  EXPECT_EQ(shuffled_order(50, 3, 4), shuffled_order(50, 3, 4));
  EXPECT_NE(shuffled_order(50, 3, 4), shuffled_order(50, 3, 5));
  EXPECT_NE(shuffled_order(50, 3, 4), shuffled_order(50, 4, 3));
}

// A checkpoint holds only a position in the order, so the order must never change.
TEST(Sampler, TheOrderIsTheSameInEveryBuild) {
  EXPECT_THAT(shuffled_order(8, 0, 0), testing::ElementsAre(6, 4, 7, 1, 3, 0, 5, 2));
}

TEST(Sampler, EveryOrderIsAsLikely) {
  std::map<std::vector<int32_t>, int> seen;
  for (int epoch = 0; epoch < 24000; ++epoch) ++seen[shuffled_order(4, 0, epoch)];
  ASSERT_EQ(seen.size(), 24);
  for (const auto& [order, times] : seen) EXPECT_NEAR(times, 1000, 125);  // four stds
}

TEST(Sampler, TheSeedAloneDecidesWhatIsHeldOut) {
  const Partition parts = hold_out_by_position(3, 8, 0);
  EXPECT_THAT(parts.held_out, testing::ElementsAre(1, 4, 5));
  EXPECT_THAT(parts.train, testing::ElementsAre(0, 2, 3, 6, 7));
  EXPECT_NE(hold_out_by_position(3, 8, 1).held_out, parts.held_out);
  EXPECT_EQ(hold_out_by_position(0, 8, 0).train, file_order(8));
}

TEST(Sampler, ARanksBatchIsThePositionsThatFallToIt) {
  for (int ranks = 1; ranks < 8; ++ranks) {
    std::vector<int> counted(ranks);
    for (int global_batch = 0; global_batch < 20; ++counted[global_batch++ % ranks]) {
      for (int rank = 0; rank < ranks; ++rank)
        EXPECT_EQ(rank_batch_size(global_batch, rank, ranks), counted[rank]);
    }
  }
}

}  // namespace
}  // namespace ddp
