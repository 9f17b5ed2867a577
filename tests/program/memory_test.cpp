// What a run needs of memory, and what happens where it has less.
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;

using Memory = ProgramTest;

// Nearly all of the model is one tensor, of 64 MB.
const Words kWide =
    words("--model mlp --hidden 4096,4096 --threads 1 --device cpu --batch_size 52");

TEST_F(Memory, SavingResumingAndEvalTakeNoMoreThanTraining) {
  const auto peak_of = [&](const Words& flags) {
    const Outcome outcome = run(flags);
    EXPECT_EQ(outcome.status, 0) << outcome;
    return static_cast<double>(outcome.peak_bytes);
  };
  const double program = peak_of(words("--epochs 1 --device cpu"));
  for (const auto& [optimizer, arrays] : {std::pair("sgd", 2), {"adam", 4}}) {
    const double training = program + arrays * 4.0 * 4096 * (4096 + 32);
    const Words flags = kWide + Words{"--opt", optimizer, "--output-dir", optimizer};
    // With no learning, the first epoch's model stays the best, and later checkpoints copy it.
    for (const char* more : {"--lr 0 --epochs 1", "--resume auto --epochs 2"}) {
      EXPECT_LE(peak_of(flags + words(more)), 1.15 * training) << optimizer << more;
    }
    const std::string checkpoint = fmt::format("{}/checkpoint-4.safetensors", optimizer);
    EXPECT_LE(peak_of(kWide + Words{"eval", "--checkpoint", checkpoint}), 1.15 * training);
  }
}

TEST_F(Memory, WhatCannotFitIsRefusedWithItsSizeAndAFlagThatFits) {
  write_dataset(folder_ / "data", {toy_dataset(3000, 28, 28, 5, 1), toy_dataset(9, 28, 28, 5, 2)});
  const Words flags =
      words("--model cnn --max-steps 1 --device cpu --global-batch-size 3000 --batch_size");
  const Words limit{"SLURM_MEM_PER_NODE=200"};
  for (const int ranks : {1, 2}) {
    const std::string error = one_error({run(flags + Words{"3000"}, limit + mpiexec(ranks))}, 2);
    EXPECT_THAT(error, AllOf(testing::ContainsRegex("needs 3.. MB"), HasSubstr("limit is 210 MB")));
    const std::string advice = error.substr(error.find("--batch_size ") + 13);
    const Outcome outcome =
        run(flags + Words{advice.substr(0, advice.find(','))}, limit + mpiexec(ranks));
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_LE(ranks * outcome.peak_bytes, 200 << 20);
  }
  EXPECT_THAT(one_error({run(words("--model mlp --hidden 20000,20000 --device cpu"),
                             {"prlimit", "--as=900000000"})},
                        2),
              AllOf(HasSubstr("limit is 900 MB"), HasSubstr("--hidden")));
}

}  // namespace
}  // namespace ddp
