// cnn and resnet18 through the files of cuda/, on the emulator.
#include <regex>

#include "emulated/emulated_test.h"
#include "engine/core/safetensors.h"
#include "support/photos.h"

namespace ddp {
namespace {

class Convolutions : public OnEmulator<ProgramTest> {
 protected:
  void SetUp() override {
#ifndef DDP_CUDNN_DIR
    EXPECT_THAT(one_error({run(kOnCuda + words("--model cnn"))}, 2),
                testing::HasSubstr("no cuDNN"));
    GTEST_SKIP() << "this build has no cuDNN";
#endif
    write_dataset(folder_ / "data", {toy_dataset(25, 6, 8, 5, 1), toy_dataset(5, 6, 8, 5, 2)});
  }
};

TEST_F(Convolutions, TheCnnMatchesTheCpuFromWithinTheGraph) {
  const Words flags = words(
      "--model cnn --lr 0.05 --global-batch-size 8 --epochs 1 --augment crop,flip --overwrite");
  const Tensors cpu = train("cpu", flags + words("--device cpu --reference"));
  const Words split = words("--bucket-mb 0 --batch_size 3");
  EXPECT_LE(largest_difference(train("cuda", flags + kOnCuda + split, mpiexec(2)), cpu), 1e-6);
  EXPECT_THAT(trace(1), testing::HasSubstr("launches, 4 all"));
  const Tensors alone = train("cuda", flags + kOnCuda);
  EXPECT_LE(largest_difference(alone, cpu), 1e-6);
  EXPECT_EQ(occurrences(trace(0), "bf16"), 0);

  const Tensors rounded = train("cuda", flags + kOnCuda + words("--precision bf16"));
  EXPECT_THAT(largest_difference(rounded, alone),
              testing::AllOf(testing::Gt(1e-6), testing::Lt(3e-3)));
  EXPECT_GT(occurrences(trace(0), "bf16 convolution"), 0);
}

// At this size the ring has three batches, so its places are used again while copies are queued.
TEST_F(Convolutions, AStreamedFineTuningMatchesTheCpuAndResumes) {
  write_members(folder_ / "photos", toy_photos("", 40, /*classes=*/7));
  for (const char* model : {"--model cnn --image-size 8 --freeze net.0 --lr 0.05",
                            "--model linear --image-size 200 --lr 1e-5"}) {
    const Words flags =
        words(model) + words(
                           "--data_dir photos --augment rrc,flip --color-jitter 0.3 --reprob 0.5 "
                           "--mixup 0.5 --cutmix 1 --model-ema --model-ema-decay 0.5 "
                           "--global-batch-size 6 --epochs 1 --dump-batches 1 --overwrite");
    const Tensors cpu = train("cpu", flags + words("--device cpu"));
    train("cuda", flags + kOnCuda + words("--max-steps 1"), mpiexec(2));
    EXPECT_LE(largest_difference(
                  train("cuda", kOnCuda + words("--data_dir photos --resume auto --epochs 1"),
                        mpiexec(2)),
                  cpu),
              1e-6);
    EXPECT_GT(occurrences(trace(1), "pinned upload"), 0);
    EXPECT_EQ(occurrences(trace(1), "graph"), 1);
    EXPECT_EQ(metrics("cuda")[0].at("test_top5"), metrics("cpu")[0].at("test_top5"));
    const auto batch = [&](const char* run) {
      return read_tensors(folder_ / run / "batch-0.safetensors");
    };
    EXPECT_LE(largest_difference(batch("cuda"), batch("cpu")), 1e-5);
  }
}

TEST_F(Convolutions, AStepTakesFewLaunches) {
  write_dataset(folder_ / "data", {toy_dataset(4, 28, 28, 5, 1), toy_dataset(1, 28, 28, 5, 2)});
  for (const auto& [model, most] : {std::pair("cnn", 27), {"resnet18", 171}}) {
    train(model,
          kOnCuda + words("--max-steps 1 --batch_size 1 --momentum 0.9 --model") + Words{model});
    const std::string calls = trace(0);
    std::smatch count;
    ASSERT_TRUE(std::regex_search(calls, count, std::regex(R"((\d+) launches)")));
    EXPECT_LE(std::stoi(count[1]), most);
  }
}

// The emulator's best engine needs 1100 MB.
TEST_F(Convolutions, TheWorkspaceFollowsTheFreeMemory) {
  const Words flags = kOnCuda + words("--model cnn --batch_size 8 --epochs 1");
  const Tensors lean = train("lean", flags);
  EXPECT_THAT(trace(0), testing::Not(testing::HasSubstr("greedy")));
  set_machine({"DDP_EMULATOR_MEGABYTES=2000"});
  EXPECT_EQ(train("greedy", flags), lean);
  EXPECT_EQ(occurrences(trace(0), "greedy convolution"), occurrences(trace(0), "convolution"));
}

TEST_F(Convolutions, ResNetMatchesTheCpuOnTwoRanks) {
  // Every ReLU is well on or well off, so that rounding switches none.
  Tensors steady = train("first", words("--model resnet18 --lr 0 --max-steps 1 --device cpu"));
  for (auto& [name, tensor] : steady) {
    if (name.starts_with("fc.") || tensor.shape.size() != 1) continue;
    for (size_t c = 0; c < tensor.values.size(); ++c) {
      if (name.ends_with("weight")) tensor.values[c] = 0.05F;
      if (name.ends_with("bias")) tensor.values[c] = c % 2 == 0 ? 0.4F : -0.4F;
    }
  }
  write_file(folder_ / "steady", encode_safetensors({lazily(steady), {}}));
  const Words flags = words("--model resnet18 --init steady --batch_size 6 --epochs 1");
  const Tensors cpu = train("cpu", flags + words("--device cpu"), mpiexec(2));
  EXPECT_LE(largest_difference(train("cuda", flags + kOnCuda, mpiexec(2)), cpu), 1e-5);
  EXPECT_GE(largest_difference(cpu.at("conv1.weight").values, steady["conv1.weight"].values), 1e-4);
  EXPECT_NEAR(metrics("cuda")[0]["test_loss"], metrics("cpu")[0]["test_loss"], 1e-5);
  // A bucket ends with the tensor that takes it past a 16th of the model.
  EXPECT_THAT(trace(1), testing::HasSubstr("launches, 7 all"));
}

}  // namespace
}  // namespace ddp
