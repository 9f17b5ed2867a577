// What goes by a reduce-scatter, and --verify-every, on emulated GPUs.
#include "emulated/emulated_test.h"
#include "support/same_bits.h"

namespace ddp {
namespace {

using BetweenGpus = OnEmulator<ProgramTest>;

// A ResNet takes the emulator long, so it only gets one small step.
TEST_F(BetweenGpus, EveryModelHasTheSameBitsOnAnyRanks) {
  set_machine({"DDP_EMULATOR_GPUS=9"});
  for (const auto& [model, recipe] : recipes_of_all_models(folder_.path())) {
#ifndef DDP_CUDNN_DIR
    if (model == "cnn" || model == "resnet18") continue;
#endif
    const char* more =
        model == "resnet18"
            ? "--max-steps 1 --batch_size 2 --global-batch-size 5 --freeze layer4,layer3"
        : model == "vit" ? "--fp16"
                         : "--verify-every 2";
    const Words flags = kOnCuda + kReproducible + recipe + words(more);
    train(model, flags);
    for (const int ranks : model == "mlp" ? std::vector{2, 3, 5, 9} : std::vector{3}) {
      const std::string name = fmt::format("{}-{}", model, ranks);
      train(name, flags, mpiexec(ranks));
      expect_same_bits(folder_ / name, folder_ / model);
    }
  }
}

TEST_F(BetweenGpus, ShardsAndBf16GiveWhatTheyGiveOnCpus) {
  const Words flags = words(
      "--model mlp --hidden 37,9 --lr 0.05 --momentum 0.9 --clip-grad 0.2 --global-batch-size 40 "
      "--batch_size 6");
  const Words four = flags + words("--max-steps 4");
  const Tensors cpu = train("cpu", four + words("--device cpu"));
  train("sharded", flags + kOnCuda + words("--shard-optimizer --max-steps 2"), mpiexec(3));
  EXPECT_LE(
      largest_difference(
          train("sharded", four + kOnCuda + words("--shard-optimizer --resume auto"), mpiexec(2)),
          cpu),
      1e-6);
  EXPECT_THAT(
      largest_difference(
          train("bf16", four + kOnCuda + words("--grad-dtype bf16 --verify-every 1"), mpiexec(3)),
          cpu),
      testing::AllOf(testing::Gt(2e-6), testing::Lt(1e-3)));
}

TEST_F(BetweenGpus, AGpuThatMultipliesWronglyIsNamed) {
  const Words flags = kOnCuda + words("--model mlp --hidden 9 --verify-every 2");
  const Outcome outcome = run(
      flags + words(": -n 1 env DDP_EMULATOR_DEFECT=wrong-product") + program_ + flags, mpiexec(2));
  EXPECT_EQ(outcome.status, 1) << outcome;
  EXPECT_THAT(outcome.err,
              testing::ContainsRegex("At fault is rank 2 on host .*, device cuda \\(GPU 2, "));
}

}  // namespace
}  // namespace ddp
