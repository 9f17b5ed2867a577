// cnn and resnet18 through the files of cuda/, on the emulator.
#include <regex>

#include "emulated/emulated_test.h"
#include "engine/core/safetensors.h"
#include "support/photos.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::Not;

class Cnn : public OnEmulator<ProgramTest> {
 protected:
  void SetUp() override { write_images(6, 8); }

  void write_images(int height, int width, int count = 25) {
    write_dataset(folder_ / "data", {toy_dataset(count, height, width, 5, 1),
                                     toy_dataset((count + 4) / 5, height, width, 5, 2)});
  }

  int launches_of_a_step(const std::string& flags) {
    train("counted", kOnCuda + words("--max-steps 1 --batch_size 1 --momentum 0.9 " + flags));
    const std::string calls = trace(0);
    std::smatch count;
    EXPECT_TRUE(std::regex_search(calls, count, std::regex(R"((\d+) launches)")));
    return std::stoi(count[1]);
  }
};

class Convolutions : public Cnn {
 protected:
  void SetUp() override {
    Cnn::SetUp();
#ifndef DDP_CUDNN_DIR
    EXPECT_THAT(one_error({run(kOnCuda + words("--model resnet18"))}, 2), HasSubstr("no cuDNN"));
    GTEST_SKIP() << "this build has no cuDNN";
#endif
  }

  // Every ReLU is well on or well off, so that rounding switches none.
  Tensors write_steady_resnet() {
    Tensors steady = train("first", words("--model resnet18 --lr 0 --max-steps 1 --device cpu"));
    for (auto& [name, tensor] : steady) {
      if (name.starts_with("fc.") || tensor.shape.size() != 1) continue;
      for (size_t c = 0; c < tensor.values.size(); ++c) {
        if (name.ends_with("weight")) tensor.values[c] = 0.05F;
        if (name.ends_with("bias")) tensor.values[c] = c % 2 == 0 ? 0.4F : -0.4F;
      }
    }
    write_file(folder_ / "steady", encode_safetensors({lazily(steady), {}}));
    return steady;
  }
};

TEST_F(Cnn, MatchesTheCpuFromWithinTheGraphWithoutCudnn) {
  const Words flags = words(
      "--model cnn --lr 0.05 --global-batch-size 8 --epochs 1 --augment crop,flip --overwrite");
  const Tensors cpu = train("cpu", flags + words("--device cpu --reference"));
  const Words split = words("--bucket-mb 0 --batch_size 3");
  EXPECT_LE(largest_difference(train("cuda", flags + kOnCuda + split, mpiexec(2)), cpu), 1e-6);
  EXPECT_THAT(trace(1), testing::HasSubstr("launches, 4 all"));
  const Tensors alone = train("cuda", flags + kOnCuda);
  EXPECT_LE(largest_difference(alone, cpu), 1e-6);
  EXPECT_EQ(occurrences(trace(0), "bf16"), 0);
  EXPECT_EQ(occurrences(trace(0), "convolution"), 0);

  const Tensors rounded = train("cuda", flags + kOnCuda + words("--precision bf16"));
  EXPECT_THAT(largest_difference(rounded, alone),
              testing::AllOf(testing::Gt(1e-6), testing::Lt(3e-3)));
}

// No band of the second layer's images fits into shared memory.
TEST_F(Convolutions, TheCnnTakesCudnnForWideImages) {
  write_images(4, 104);
  const Words flags = words("--model cnn --lr 0.05 --batch_size 8 --epochs 1 --overwrite");
  EXPECT_LE(largest_difference(train("cuda", flags + kOnCuda),
                               train("cpu", flags + words("--device cpu --reference"))),
            1e-6);
  train("cuda", flags + kOnCuda + words("--precision bf16"));
  EXPECT_GT(occurrences(trace(0), "bf16 convolution"), 0);
}

// At this size the ring has three batches, so its places are used again while copies are queued.
TEST_F(Cnn, AStreamedFineTuningMatchesTheCpuAndResumes) {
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

TEST_F(Cnn, AStepTakesFewLaunches) {
  write_images(28, 28, 4);
  EXPECT_LE(launches_of_a_step("--model cnn"), 22);
}

TEST_F(Convolutions, AStepOfResNetTakesFewLaunches) {
  write_images(32, 32, 4);
  EXPECT_LE(launches_of_a_step("--model resnet18 --precision bf16"), 175);
}

TEST_F(Convolutions, OnlyAResNetInFp32IsToldOfBf16) {
  const auto notes = [&](const std::string& flags) {
    const Outcome outcome = run(words("--batch_size 2 --lr 0 --max-steps 1 " + flags));
    EXPECT_EQ(outcome.status, 0) << outcome;
    return outcome.err;
  };
  const auto tells = HasSubstr("--precision bf16 is several times faster");
  EXPECT_THAT(notes("--device cuda --model resnet18"), tells);
  for (const char* flags : {"--device cuda --model resnet18 --precision tf32",
                            "--device cuda --model cnn", "--device cpu --model resnet18"})
    EXPECT_THAT(notes(flags), Not(tells)) << flags;
}

TEST_F(Convolutions, KernelsThatFailTheirProofsGiveWayToThePlainForms) {
  write_steady_resnet();
  const std::map<std::string, Words> kernels{
      {"--model cnn", {"DirectConv"}},
      {"--model resnet18 --init steady", {"BatchNorm", "ReshapedConv"}}};
  for (const auto& [model, names] : kernels) {
    const Words flags = words(model + " --batch_size 4 --max-steps 1 --overwrite");
    set_machine({});
    const Tensors cpu = train("cpu", flags + words("--device cpu"));
    set_machine({"DDP_EMULATOR_DEFECT=wrong-tuned-kernels"});
    const Outcome outcome = run(flags + kOnCuda + words("--output-dir run"));
    ASSERT_EQ(outcome.status, 0) << outcome;
    for (const std::string& name : names)
      EXPECT_EQ(occurrences(outcome.err, "the " + name + " kernel failed its proof"), 1) << outcome;
    EXPECT_LE(largest_difference(read_tensors(folder_ / "run/model.safetensors"), cpu), 1e-5);
  }
}

// The emulator's best engine needs 1100 MB.
TEST_F(Convolutions, TheWorkspaceFollowsTheFreeMemory) {
  write_images(4, 104);
  const Words flags = kOnCuda + words("--model cnn --batch_size 8 --epochs 1");
  const Tensors lean = train("lean", flags);
  EXPECT_THAT(trace(0), Not(HasSubstr("greedy")));
  set_machine({"DDP_EMULATOR_MEGABYTES=2000"});
  EXPECT_EQ(train("greedy", flags), lean);
  EXPECT_EQ(occurrences(trace(0), "greedy convolution"), occurrences(trace(0), "convolution"));
}

// The emulator runs the two streams and the all-reduces in any order that their waits allow.
TEST_F(Convolutions, ResNetMatchesTheCpuOnTwoRanks) {
  Tensors steady = write_steady_resnet();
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
