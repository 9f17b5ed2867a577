#include "engine/dist/gpu_choice.h"

#include "support/scratch.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::FieldsAre;
using testing::HasSubstr;

RankGpus rank(const std::string& host, const GpuReport& report, const Environment& variables = {}) {
  RankGpus rank = gpus_granted(host, variables);
  rank.report = report;
  return rank;
}

const GpuReport kNoDriver{{}, 0, "no driver."};
const Environment kInJob{{"SLURM_JOB_ID", "1"}};

TEST(GpuChoice, TakesGpusWhenEveryRankHasItsOwn) {
  const RankGpus first = rank("a", {{"x", "y"}, 0, ""});
  EXPECT_THAT(choose_gpus({first, rank("a", {{"x", "y"}, 1, ""})}, false), FieldsAre(true, ""));
  EXPECT_THAT(choose_gpus({rank("a", {{"x"}, 0, ""}), rank("a", {{"y"}, 0, ""})}, false),
              FieldsAre(true, ""));
  EXPECT_THAT(choose_gpus({first}, false),
              FieldsAre(true, HasSubstr("a has 2 GPUs and only 1 rank")));
}

TEST(GpuChoice, RanksThatNcclTakesForOtherNodesMayShareOne) {
  const auto with_id = [](const char* id) {
    return rank("a", {{"x"}, 0, ""}, {{"NCCL_HOSTID", id}});
  };
  EXPECT_THAT(choose_gpus({with_id("0"), with_id("1")}, false), FieldsAre(true, ""));
  EXPECT_THAT(choose_gpus({with_id("0"), with_id("0")}, false),
              FieldsAre(false, HasSubstr("share")));
}

TEST(GpuChoice, WithoutGpusTakesTheCpuAndSaysWhy) {
  for (const Environment& none : std::vector<Environment>{{},
                                                          kInJob,
                                                          {{"CUDA_VISIBLE_DEVICES", ""}},
                                                          {{"CUDA_VISIBLE_DEVICES", "-1"}},
                                                          {{"CUDA_VISIBLE_DEVICES", "NoDevFiles"}},
                                                          {{"SLURM_GPUS_ON_NODE", "0"}}}) {
    EXPECT_THAT(choose_gpus({rank("a", kNoDriver, none)}, false),
                FieldsAre(false, "using the CPU, because no driver."));
  }
  EXPECT_THAT(choose_gpus({rank("a", {{"x"}, 0, ""}), rank("b", kNoDriver)}, false),
              FieldsAre(false, HasSubstr("for rank 1 on b, no driver")));
}

TEST(GpuChoice, NeverBurnsAnAllocationOnTheCpu) {
  for (const auto& given : Environment{{"SLURM_JOB_GPUS", "0"},
                                       {"SLURM_STEP_GPUS", "2,3"},
                                       {"SLURM_GPUS_ON_NODE", "1"},
                                       {"CUDA_VISIBLE_DEVICES", "0"}}) {
    EXPECT_THAT(refusal([&] {
                  choose_gpus({rank("a", kNoDriver), rank("b", kNoDriver, {given})}, false);
                }),
                AllOf(HasSubstr(given.first), HasSubstr("no driver"), HasSubstr("--device cpu")));
  }
  EXPECT_EQ(refusal([] { choose_gpus({rank("a", kNoDriver)}, true); }),
            "--device cuda: no driver.");
}

TEST(GpuChoice, TwoRanksOnOneGpuAreNamed) {
  const auto sharing = [](const Environment& variables) {
    return std::vector{rank("b", {{"z"}, 0, ""}, variables), rank("a", {{"x"}, 0, ""}, variables),
                       rank("a", {{"y", "x"}, 1, "busy."}, variables)};
  };
  const auto named = HasSubstr("ranks 1 and 2 on a would share a GPU");
  EXPECT_THAT(choose_gpus(sharing({{"CUDA_VISIBLE_DEVICES", "0"}}), false),
              FieldsAre(false, named));
  EXPECT_THAT(refusal([&] { choose_gpus(sharing(kInJob), false); }), named);
  EXPECT_THAT(refusal([&] { choose_gpus(sharing({}), true); }), named);
}

}  // namespace
}  // namespace ddp
