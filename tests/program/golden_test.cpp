#include "support/golden.h"

namespace ddp {
namespace {

class Golden : public ProgramTest,
               public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  Golden() { write_golden_dataset(folder_ / "data"); }
};

TEST_P(Golden, TwentyStepsMatchPyTorch) {
  const auto& [model, recipe] = GetParam();
  const GoldenRun golden(DDP_TESTS_DIR "/golden", model, recipe);
  golden.expect_same(train("fast", golden.flags()));
  golden.expect_same(train("plain", golden.flags() + Words{"--reference"}));
  if (model == "mlp") golden.expect_same(train("two", golden.flags(), mpiexec(2)));
  golden.expect_same(train("three", golden.flags() + Words{"--log-every", "20"}, mpiexec(3)));
  EXPECT_NEAR(nlohmann::json::parse(read_file(folder_ / "three/steps.jsonl"))["train_loss"],
              golden.last_loss(), 1e-5);
}

INSTANTIATE_TEST_SUITE_P(Of, Golden,
                         testing::Combine(testing::Values("linear", "mlp"),
                                          testing::ValuesIn(kGoldenRecipes)),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

}  // namespace
}  // namespace ddp
