// Training through the files of cuda/, on the emulator.
#include "emulated/training_test.h"

#include "support/golden.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::Not;

TEST_F(Training, LinearMatchesTheCpu) {
  expect_cpu_results(
      kShortLastBatch + Words{"--lr", "0.1"},
      {{1, {}}, {1, {"--reference"}}, {1, {"--batch_size", "5"}}, {2, {}}, {3, {"--reference"}}});
}

TEST_F(Training, MlpMatchesTheCpu) {
  expect_cpu_results(kShortLastBatch + kSmallMlp + Words{"--lr", "0.03", "--momentum", "0.9"},
                     {{1, {}},
                      {2, {"--reference"}},
                      {2, {"--bucket-mb", "0"}},
                      {3, {}},
                      // 6, 6 and 5 samples: the last rank has one micro-batch fewer.
                      {3, {"--batch_size", "5", "--bucket-mb", "0"}}});
}

TEST_F(Training, DenseModelsMatchTheCpuThroughCublasToo) {
  use_old_gpus();
  expect_cpu_results(kShortLastBatch + Words{"--lr", "0.1"}, {{1, {}}, {2, {}}});
  expect_cpu_results(kShortLastBatch + kSmallMlp + words("--lr 0.03 --momentum 0.9"), {{1, {}}});
  EXPECT_THAT(trace(0), HasSubstr("use cuBLAS"));
}

TEST_F(Training, MatchesTheCpuWhereTheEnvironmentAsksNcclNotToBlock) {
  set_machine({"NCCL_COMM_BLOCKING=0"});
  expect_cpu_results({"--epochs", "1", "--global-batch-size", "32"},
                     {{2, {}}, {2, {"--shard-optimizer"}}});
}

TEST_F(Training, ResumesBitForBitAndOnTheOtherDevice) {
  const Words flags = kBusyRecipe + words("--momentum 0.9 --global-batch-size 17 --epochs 2");
  const Tensors unbroken = train("unbroken", flags + kOnCuda);
  EXPECT_GE(train_stepwise("run", flags + kOnCuda, {}), 7);
  expect_same_run("run", "unbroken");

  const Words mixed = flags + words("--resume auto --output-dir mixed --device");
  for (const char* device : {"cuda", "cpu"}) {
    EXPECT_EQ(run(mixed + Words{device, "--time-limit", "1e-6"}).status, 75);
  }
  EXPECT_LE(largest_difference(train("mixed", mixed + Words{"cuda"}, mpiexec(2)), unbroken), 1e-6);

  train("tf32", kOnCuda + words("--precision tf32 --epochs 1"));
  EXPECT_THAT(run(words("--resume auto --output-dir tf32 --epochs 2 --device cpu")),
              testing::FieldsAre(0, HasSubstr("Epoch 1"), HasSubstr("becomes fp32"), testing::_));
}

TEST_F(Training, IsTracedByEventsAndNamedForNsight) {
  const Words flags = kSmallMlp + kOnCuda + words("--batch_size 5 --epochs 1 --bucket-mb 0");
  EXPECT_EQ(train("traced", flags + words("--trace trace.json"), mpiexec(2)),
            train("plain", flags, mpiexec(2)));
  expect_trace("trace.json", /*ranks=*/2, /*steps=*/5, /*all_reduces=*/3);
  train("timed", kOnCuda + words("--batch_size 2 --epochs 1"), mpiexec(2));
  EXPECT_GT(occurrences(trace(0), "stamp"), 0);
#ifdef DDP_NVTX_TOOL
  EXPECT_THAT(
      run(kOnCuda + words("--max-steps 1 --reference"), {"NVTX_INJECTION64_PATH=" DDP_NVTX_TOOL})
          .err,
      HasSubstr("[training steps[forward and backward][update]][evaluation][checkpoint]"));
#else
  GTEST_SKIP() << "this toolkit has no NVTX";
#endif
}

TEST_F(Training, ALargeBatchMatchesTheCpuInAsFewLaunches) {
  use_old_gpus();
  write_dataset(folder_ / "data", {toy_dataset(1300, 3, 5, 5, 1), toy_dataset(41, 3, 5, 5, 2)});
  const Words large = kSmallMlp + words("--batch_size 600 --epochs 1 --lr 0.1");
  expect_cpu_results(large, {{1, {}}});
  EXPECT_EQ(graph_of(large, 1).first, graph_of(kSmallMlp, 1).first);
}

TEST_F(Training, TwentyStepsMatchPyTorch) {
  write_golden_dataset(folder_ / "data");
  for (const std::string model : {"linear", "mlp"}) {
    int turn = 0;
    for (const std::string& recipe : kGoldenRecipes) {
      const GoldenRun golden(DDP_TESTS_DIR "/golden", model, recipe);
      const Words flags = golden.flags() + kOnCuda + Words{"--overwrite"};
      SCOPED_TRACE(fmt::format("{}", flags));
      golden.expect_same(train("run", flags));
      // Over the two models, each recipe also runs on several ranks and without a graph.
      const bool plain = (turn++ + (model == "mlp" ? 1 : 0)) % 2 == 0;
      golden.expect_same(plain ? train("run", flags + Words{"--reference"})
                               : train("run", flags, mpiexec(model == "mlp" ? 3 : 2)));
    }
  }
}

TEST_F(Training, RepeatsBitForBitInWhateverOrderTheGpuWorks) {
  const Words flags =
      kShortLastBatch + kSmallMlp + kOnCuda + Words{"--optimizer", "adam", "--bucket-mb", "0"};
  const Tensors first = train("first", flags, mpiexec(2));
  set_machine({"DDP_EMULATOR_SEED=7"});
  EXPECT_EQ(train("second", flags, mpiexec(2)), first);
  for (const char* name : {"train_loss", "test_loss"}) {
    EXPECT_EQ(metrics("second").back()[name], metrics("first").back()[name]);
  }
}

TEST_F(Training, AStepThroughCublasTakesFewLaunches) {
  use_old_gpus();
  for (const int ranks : {1, 2}) {
    const Words flags{"--global-batch-size", "32", "--model"};
    const auto linear = graph_of(flags + Words{"linear"}, ranks);
    const auto mlp = graph_of(flags + Words{"mlp"}, ranks);
    EXPECT_LE(linear.first, 6);
    EXPECT_LE(mlp.first, 16);
    EXPECT_EQ(linear.second, ranks - 1);
    EXPECT_EQ(mlp.second > 0, ranks > 1);
  }
  EXPECT_EQ(graph_of(kSmallMlp + Words{"--batch_size", "8", "--bucket-mb", "0"}, 2).second, 3);
}

TEST_F(Training, AWholeRecipeIsOneGraphWithOneAllReduce) {
  const Words flags =
      kSmallMlp + Words{"--global-batch-size", "17",     "--batch_size",   "4",  "--lr",      "0.1",
                        "--schedule",          "cosine", "--warmup-steps", "2",  "--dropout", "0.3",
                        "--clip-grad",         "0.5",    "--val-split",    "0.2"};
  expect_cpu_results(flags + Words{"--epochs", "2", "--eval-every", "3"}, {{2, {}}});
  EXPECT_EQ(graph_of(flags, 2).second, 1);
}

// A capture refuses to allocate, copy or wait, so a graph has none of that.
TEST_F(Training, StepsAfterTheFirstAreOnlyReplays) {
  use_old_gpus();
  const Words flags =
      kSmallMlp + kOnCuda + Words{"--global-batch-size", "8", "--max-steps", "12", "--overwrite"};
  for (const int ranks : {1, 2}) {
    train("run", flags, mpiexec(ranks));
    const std::string calls = trace(0);
    ASSERT_EQ(occurrences(calls, "replay"), 11);
    // The loop reads the state after each burst of steps.
    const size_t first = calls.find("replay");
    EXPECT_THAT(calls.substr(first, calls.rfind("replay") - first),
                testing::MatchesRegex("(replay\n(download\nwait\n)?)+"));
  }
  train("run", flags + Words{"--reference"});
  EXPECT_THAT(trace(0), Not(HasSubstr("graph")));
}

TEST_F(Training, WeighsAndScoresClassesAsTheCpuDoes) {
  for (const Words& model : {kSmallMlp, words("--classes 300")}) {
    expect_cpu_results(model + words("--class-weights balanced --val-split 0.3 --lr 0.1 "
                                     "--global-batch-size 17 --epochs 3"),
                       {{1, {}}, {2, {}}});
    for (const char* field : {"test_balanced_accuracy", "val_balanced_accuracy"})
      EXPECT_EQ(metrics("cuda").back().at(field), metrics("cpu").back().at(field));
  }
}

TEST_F(Training, EvalGivesTheCpusResult) {
  train("run", kSmallMlp + Words{"--device", "cpu", "--lr", "0.1"});
  const Words eval{"eval", "--checkpoint", "run/model.safetensors"};
  const std::string expected = run(eval + Words{"--device", "cpu"}).out;
  EXPECT_THAT(expected, HasSubstr(" of 41)"));
  for (const int ranks : {1, 3}) {
    const Outcome outcome = run(eval + kOnCuda, mpiexec(ranks));
    EXPECT_THAT(outcome.err, HasSubstr("device cuda"));
    EXPECT_EQ(outcome.out, expected);
  }
}

TEST_F(Training, LowerPrecisionsDifferALittle) {
  const Words flags = kShortLastBatch + kOnCuda + Words{"--lr", "0.1", "--precision"};
  const Tensors fp32 = train("fp32", flags + Words{"fp32"});
  const double tf32 = largest_difference(train("tf32", flags + Words{"tf32"}), fp32);
  const double bf16 = largest_difference(train("bf16", flags + Words{"bf16"}), fp32);
  // Weights stay below 1, and the two keep 10 and 7 bits of them.
  EXPECT_GT(tf32, 1e-6);
  EXPECT_LT(tf32, 0x1p-10);
  EXPECT_GT(bf16, 2 * tf32);
  EXPECT_LT(bf16, 0x1p-7);
}

}  // namespace
}  // namespace ddp
