#include "support/golden.h"

namespace ddp {
namespace {

class Golden : public ProgramTest,
               public testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  // The data of golden/make_golden.py. In batches of 8, each epoch ends with one of 2.
  Golden() {
    const auto pixels = std::make_shared<std::vector<uint8_t>>();
    const auto labels = std::make_shared<std::vector<int32_t>>();
    for (int i = 0; i < 50 * 32; ++i) {
      pixels->push_back((i * i * 7 + i * 13) % 251);
      if (i % 32 == 0) labels->push_back(pixels->back() % 5);
    }
    const Dataset data{{pixels, pixels->data()}, {labels, labels->data()}, 50, 4, 8, 5};
    write_dataset(folder_ / "data", {data, data});
  }
};

TEST_P(Golden, TwentyStepsMatchPyTorch) {
  const auto& [model, recipe] = GetParam();
  const GoldenRun golden(DDP_TESTS_DIR "/golden", model, recipe);
  golden.expect_same(train("fast", golden.flags()));
  golden.expect_same(train("plain", golden.flags() + Words{"--reference"}));
  golden.expect_same(train("ranks", golden.flags(), mpiexec(3)));
}

INSTANTIATE_TEST_SUITE_P(Of, Golden,
                         testing::Combine(testing::Values("linear", "mlp"),
                                          testing::Values("sgd", "momentum", "adam", "adamw")),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

}  // namespace
}  // namespace ddp
