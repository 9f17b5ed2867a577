// Small dense models, whose steps are one kernel. gpu/dense_test.cpp has its arithmetic.
#include "emulated/training_test.h"
#include "support/photos.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::Not;

class DenseKernel : public Training {
 protected:
  bool takes_kernel(const std::string& flags) const {
    const Outcome outcome = run(kOnCuda + words("--print-ops " + flags));
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_THAT(outcome.err, Not(HasSubstr("plain form")));
    return outcome.out.starts_with("DenseStep");
  }

  // Each burst of steps or of an evaluation ends with a download of its sums.
  int launches_beyond_downloads(const std::string& flags) const {
    train("run", kOnCuda + words("--overwrite --batch_size 1 " + flags));
    EXPECT_THAT(trace(0), Not(testing::ContainsRegex("cuBLAS|graph")));
    return occurrences(trace(0), "launch") - occurrences(trace(0), "download");
  }
};

TEST_F(DenseKernel, ServesEveryRuleAndScheduleAsTheCpuDoes) {
  const Words flags = kShortLastBatch + kSmallMlp + words("--lr 0.03 --label-smoothing 0.1");
  for (const std::string recipe : {"--momentum 0.9 --nesterov --weight-decay 0.1 --decay-all=false "
                                   "--schedule cosine --warmup-steps 3",
                                   "--optimizer adamw --eps 1e-3 --weight-decay 0.3 "
                                   "--decay-all=false --schedule linear --val-split 0.2"}) {
    EXPECT_TRUE(takes_kernel("--model mlp " + recipe));
    expect_cpu_results(flags + words(recipe), {{1, {}}, {3, {}}});
  }
}

TEST_F(DenseKernel, ServesColourImagesFromAStream) {
  write_members(folder_ / "photos", toy_photos("train/", 21));
  write_members(folder_ / "photos", toy_photos("test/", 6));
  const std::string flags =
      "--data_dir photos --image-size 6 --stream --mean 0.2,0.5,0.7 --std 0.9,0.5,0.7 "
      "--global-batch-size 8 --epochs 2 --lr 0.02";
  EXPECT_TRUE(takes_kernel(flags));
  expect_cpu_results(words(flags), {{1, {}}, {2, {}}});
}

TEST_F(DenseKernel, LeavesOtherFlagsToCublas) {
  for (const std::string flags :
       {"--dropout 0.1", "--clip-grad 1", "--augment flip", "--loss mse", "--model-ema",
        "--precision tf32", "--reproducible", "--verify-every 5", "--reference", "--freeze net.0",
        "--batch_size 4 --global-batch-size 8", "--mixup 0.5"}) {
    EXPECT_FALSE(takes_kernel("--model mlp --hidden 9 " + flags)) << flags;
  }
  set_machine({"DDP_EMULATOR_CAPABILITY=75"});
  EXPECT_FALSE(takes_kernel(""));
}

TEST_F(DenseKernel, HasTheSameBitsHoweverTheStepsAreCut) {
  const Words flags =
      kOnCuda + kShortLastBatch + kSmallMlp + words("--optimizer adam --schedule cosine");
  for (const int ranks : {1, 2}) {
    const std::string whole = fmt::format("whole-{}", ranks);
    const std::string cut = fmt::format("cut-{}", ranks);
    train(whole, flags + words("--log-every 4"), mpiexec(ranks));
    if (ranks == 1) {
      EXPECT_GE(train_stepwise(cut, flags + words("--log-every 4"), {}), 13);
    } else {
      train(cut, flags + words("--log-every 4 --checkpoint-every 3 --trace trace.json"),
            mpiexec(ranks));
    }
    expect_same_run(cut, whole);
  }
}

TEST_F(DenseKernel, TakesOneLaunchForABurstOrAnEvaluationAndNoCublas) {
  const std::string mlp = "--model mlp --hidden 37,20 ";
  const int of_linear = launches_beyond_downloads("--max-steps 1");
  const int of_mlp = launches_beyond_downloads(mlp + "--max-steps 1");
  const int downloads = occurrences(trace(0), "download");

  write_dataset(folder_ / "data", {toy_dataset(103, 4, 8, 5, 1), toy_dataset(300, 4, 8, 5, 2)});
  EXPECT_EQ(launches_beyond_downloads("--max-steps 101"), of_linear);
  EXPECT_EQ(launches_beyond_downloads(mlp + "--max-steps 101"), of_mlp);
  EXPECT_LE(occurrences(trace(0), "download") - downloads, 50) << "bursts for 100 more steps";
}

TEST_F(DenseKernel, TakesOneLaunchAndOneAllReduceAStepOnSeveralRanks) {
  EXPECT_EQ(graph_of({"--batch_size", "8"}, 2), std::pair(1, 1));
  // These gradients would fill two buckets.
  EXPECT_EQ(graph_of(words("--batch_size 1 --model mlp --hidden 500,550"), 2), std::pair(1, 1));
  EXPECT_THAT(trace(0), Not(HasSubstr("cuBLAS")));
}

TEST_F(DenseKernel, ThatIsWrongOnOneRankIsGivenUpByAll) {
  const Words flags = kOnCuda + kSmallMlp + words("--epochs 1 --global-batch-size 17");
  use_old_gpus();
  const Tensors plain = train("plain", flags, mpiexec(2));
  set_machine({"sh", "-c",
               R"([ ${PMI_RANK:-$PMIX_RANK} = 0 ] || export DDP_EMULATOR_DEFECT=wrong-tuned-kernels
                  exec "$0" "$@")"});
  const Outcome outcome = run(flags + words("--output-dir run"), mpiexec(2));
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const std::string kernel : {"DenseStep", "DenseEvaluation"}) {
    const std::string warning =
        "warning: the " + kernel +
        " kernel failed its proof on rank 1, so all ranks take its plain form";
    EXPECT_EQ(occurrences(outcome.err, warning), 1) << outcome;
  }
  EXPECT_EQ(read_tensors(folder_ / "run/model.safetensors"), plain);
  EXPECT_EQ(metrics("run").back()["test_loss"], metrics("plain").back()["test_loss"]);
}

TEST_F(DenseKernel, ThatIsRefusedIsGivenUp) {
  set_machine({"DDP_EMULATOR_DEFECT=no-cooperative-launch"});
  const Outcome outcome = run(kOnCuda + words("--max-steps 2"));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, testing::ContainsRegex("warning: the DenseStep .* plain form: .*720"));
}

TEST_F(DenseKernel, ThatFaultsEndsTheRunAndNamesTheReferencePath) {
  set_machine({"DDP_EMULATOR_DEFECT=trap"});
  const Outcome outcome = run(kOnCuda);
  EXPECT_THAT(outcome.err, Not(HasSubstr("plain form")));
  EXPECT_THAT(one_error({outcome}, 1),
              testing::AllOf(HasSubstr("719"), HasSubstr("try --reference")));
  EXPECT_EQ(run(kOnCuda + words("--reference --max-steps 1")).status, 0);
}

using Emulator = ProgramTest;

TEST_F(Emulator, RunsAGridBarrierAndReportsItsFaults) {
  program_ = {"env", "-u", "CUDA_VISIBLE_DEVICES", DDP_FAULTY_KERNELS};
  EXPECT_EQ(run({"sound"}).status, 0);
  for (const auto& [kernel, fault] : {std::pair("absent-block", "can never end"),
                                      {"not-cooperative", "can never end"},
                                      {"race-of-warps", "no barrier between them"},
                                      {"copy-not-awaited", "no barrier between them"},
                                      {"overrun", "illegal address"}}) {
    EXPECT_THAT(run({kernel}).err, HasSubstr(fault)) << kernel;
  }
}

TEST_F(Emulator, FailsRanksThatReplayGraphsOfDifferentCaptures) {
  program_ = {"env", "-u", "CUDA_VISIBLE_DEVICES", DDP_FAULTY_KERNELS};
  EXPECT_THAT(run({"other-captures"}, mpiexec(2)).err, HasSubstr("not from the same capture"));
}

}  // namespace
}  // namespace ddp
