// The operations on the flat arrays' way between ranks.
#include <bit>

#include "engine/train/verifier.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(BetweenReplicas);

// A block for each value, which is in all its places.
Tensor blocks_with(Fixture& fixture, const std::vector<float>& values) {
  std::vector<float> all;
  for (const float value : values) all.resize(all.size() + kParameterBlock, value);
  return blocks_of(fixture.put(all), all.size());
}

TEST_P(BetweenReplicas, PartsAreAddedInTheRanksOrder) {
  Fixture fixture(*backend_);
  // Only from left to right is the first 1 lost, and the last kept.
  const Tensor own = blocks_with(fixture, {-0x1p24F});
  fixture.run(AddParts{blocks_with(fixture, {0x1p24F}), blocks_with(fixture, {1, 9, NAN, 9, 1, 9}),
                       2, 3, 1, own, own},
              kNowhere);
  EXPECT_THAT(fixture.get(own), testing::Each(1));
}

TEST_P(BetweenReplicas, ACopyRoundsToBf16) {
  Fixture fixture(*backend_);
  const Tensor values = blocks_with(fixture, {1 + 0x1p-8F, 1 + 0x3p-8F});
  const Tensor rounded = blocks_with(fixture, {0, 0}).with_type(Tensor::bf16);
  fixture.run(CopyBlocks{values, rounded}, kNowhere);
  fixture.run(CopyBlocks{rounded, values}, kNowhere);
  EXPECT_EQ(fixture.get(values), fixture.get(blocks_with(fixture, {1, 1 + 0x1p-6F})));
}

TEST_P(BetweenReplicas, ADigestShowsEveryBitAndPlaceButNotWhichNan) {
  Fixture fixture(*backend_);
  const auto digest = [&](int place, uint32_t bits) {
    std::vector<float> values(3 * size_t{kParameterBlock});
    values[place] = std::bit_cast<float>(bits);
    return Digester(*backend_).digest_of({{fixture.put(values), values.size()}});
  };
  std::set<std::string> digests{digest(0, 0)};
  for (int bit = 0; bit < 32; ++bit) digests.insert(digest(70, 1U << bit));
  digests.insert({digest(71, 1), digest(134, 1)});
  EXPECT_EQ(digests.size(), 35);
  EXPECT_EQ(digest(5, 0x7fc00000), digest(5, 0xffc00001));
}

}  // namespace
}  // namespace ddp
