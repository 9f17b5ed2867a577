// Who is blamed, from given measurements.
#include "app/check/outliers.h"

#include <gmock/gmock.h>

#include "engine/train/verifier.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::vector<Ints> ranks_in(const std::vector<Outlier>& outliers) {
  std::vector<Ints> ranks(outliers.size());
  std::ranges::transform(outliers, ranks.begin(), &Outlier::ranks);
  return ranks;
}

TEST(Dissenters, AreThoseWithoutAMajorityOfTheirKind) {
  EXPECT_THAT(outvoted_ranks({"a", "a", "a"}, {"x", "y", "x"}), ElementsAre(1));
  EXPECT_THAT(outvoted_ranks({"a", "a", "b"}, {"x", "y", "x"}), ElementsAre(0, 1));
  EXPECT_THAT(outvoted_ranks({"a", "a", "b"}, {"x", "x", "y"}), IsEmpty());
}

TEST(Outliers, ASlowRankIsHeldAgainstItsKind) {
  EXPECT_THAT(ranks_in(slow_ranks({1, 1.9, 1.1, 5, 9}, {"a", "a", "a", "a", "b"})),
              ElementsAre(Ints{3}));
  EXPECT_THAT(ranks_in(slow_ranks({3, 1}, {"a", "a"})), ElementsAre(Ints{0}));
}

TEST(Outliers, SlowLinksNameTheNodeThatTheyShare) {
  const auto blamed = [](int hosts, const std::function<bool(int, int)>& is_slow) {
    std::vector<LinkSpeed> links;
    for (int i = 0; i < hosts * std::min(hosts - 1, 2); ++i) {
      const int from = i % hosts;
      const int to = (from + 1 + i / hosts) % hosts;
      links.push_back({from, to, 0, is_slow(from, to) ? 0.1 : 3 + i % 5});
    }
    return ranks_in(slow_nodes(links));
  };
  for (const int hosts : {3, 8}) {
    EXPECT_THAT(blamed(hosts, [](int, int) { return false; }), IsEmpty());
    EXPECT_THAT(blamed(hosts, [](int from, int) { return from == 1; }), ElementsAre(Ints{1}));
    EXPECT_THAT(blamed(hosts, [](int from, int to) { return from == 2 || to == 2; }),
                ElementsAre(Ints{2}));
    EXPECT_THAT(blamed(hosts, [](int from, int to) { return from == 0 && to == 1; }),
                ElementsAre(Ints{0, 1}));
  }
  EXPECT_THAT(blamed(2, [](int, int to) { return to == 0; }), ElementsAre(Ints{1, 0}));
}

}  // namespace
}  // namespace ddp
