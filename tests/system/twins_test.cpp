// cnn and resnet18 against the PyTorch that PYTHON names, and on the real CIFAR-10 in CIFAR10_DIR.
#include "support/program.h"
#include "system/python.h"

namespace ddp {
namespace {

class Twins : public ProgramTest {
 protected:
  void SetUp() override {
    if (!python_has({"torchvision"})) GTEST_SKIP() << "needs a PYTHON with torchvision";
    write_cifar(folder_ / "data/cifar10", {toy_cifar(100, 1), toy_cifar(7, 2)});
  }

  std::string twins(const std::string& arguments, const std::string& options = "") const {
    return run_python(words(options) + Words{DDP_TESTS_DIR "/system/twins.py"} + words(arguments),
                      folder_.path());
  }

  void expect_same_steps(const std::string& name, int ranks) const {
    SCOPED_TRACE(name);
    const Tensors own =
        train(name,
              words(fmt::format("--dataset cifar10 --no-shuffle --batch_size 16 --max-steps 3 "
                                "--init {}.safetensors --model {}",
                                name,
                                name == "cnn"        ? "cnn --lr 0.01"
                                : name == "resnet18" ? name
                                                     : "resnet18 --small-stem")),
              mpiexec(ranks));
    const Tensors start = read_tensors(folder_ / (name + ".safetensors"));
    const Tensors end = read_tensors(folder_ / (name + "-end.safetensors"));
    ASSERT_EQ(own.size(), end.size());
    double farthest = 0;
    for (const auto& [tensor, expected] : end) {
      const double moved = largest_difference(start.at("module." + tensor).values, expected.values);
      const double off = largest_difference(own.at(tensor).values, expected.values);
      // The second bound tells where a tensor hardly moves.
      EXPECT_LE(off, std::min(1e-5, moved / 20 + 1e-7)) << tensor;
      if (tensor.ends_with("weight")) farthest = std::max(farthest, moved);
    }
    EXPECT_GT(farthest, 1e-4);
  }
};

TEST_F(Twins, ThreeStepsMatchAndPyTorchLoadsTheResult) {
  const std::string cases = "cnn resnet18 small-stem";
  twins("train " + cases);
  for (const std::string& name : words(cases)) expect_same_steps(name, 1);
  const auto losses = nlohmann::json::parse(twins("score " + cases));
  for (const std::string& name : words(cases))
    EXPECT_NEAR(metrics(name)[0]["test_loss"], losses.at(name), 1e-5);

  const Words flags = words("--dataset cifar10 --epochs 1");
  EXPECT_EQ(train("from pickles", flags + words("--data_dir pickles")),
            train("from binary", flags));
}

TEST_F(Twins, TwoRanksMatchDdp) {
  for (const std::string name : {"cnn", "resnet18"}) {
    twins("train " + name, "-m torch.distributed.run --standalone --nproc-per-node 2");
    expect_same_steps(name, 2);
  }
}

using RealCifar = ProgramTest;

TEST_F(RealCifar, ResNetReachesPyTorchsAccuracyInAnEpoch) {
  const char* data = std::getenv("CIFAR10_DIR");
  if (data == nullptr || *data == 0) GTEST_SKIP() << "CIFAR10_DIR is not set";
  train("run",
        words("--model resnet18 --dataset cifar10 --optimizer adam --lr 1e-4 --batch_size 1024 "
              "--drop-last --epochs 1") +
            Words{"--data_dir", data});
  EXPECT_GE(metrics("run").back()["test_accuracy"], 0.42);
}

}  // namespace
}  // namespace ddp
