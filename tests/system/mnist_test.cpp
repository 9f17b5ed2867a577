// On real MNIST: MNIST_DIR names a folder with the four official files. PYTHON names a Python that
// has torch and safetensors.
#include "support/golden.h"
#include "support/web_server.h"
#include "system/python.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::Ge;
using testing::HasSubstr;
using testing::Le;
using testing::SizeIs;

class Mnist : public ProgramTest {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("MNIST_DIR");
    if (folder == nullptr || *folder == 0) GTEST_SKIP() << "MNIST_DIR is not set";
    fs::remove_all(folder_ / "data");
    fs::create_directory_symlink(fs::absolute(folder), folder_ / "data");
  }

  WebServer::Handler serve_files() const {
    return [this](const std::string& target) {
      return http_response(200, read_file(folder_ / ("data" + target)));
    };
  }
};

class MnistAndPyTorch : public Mnist {
 protected:
  void SetUp() override {
    if (std::getenv("PYTHON") == nullptr) GTEST_SKIP() << "PYTHON is not set";
    Mnist::SetUp();
  }

  std::string python(const Words& arguments) const { return run_python(arguments, folder_.path()); }
};

TEST_F(Mnist, TheDefaultsReachPyTorchsAccuracy) {
  train("run", {});
  EXPECT_THAT(metrics("run").back()["test_accuracy"].get<double>(), AllOf(Ge(0.89), Le(0.90)));
}

TEST_F(Mnist, TheMlpReachesPyTorchsAccuracyWithin120Megabytes) {
  const Outcome outcome = run({"--model", "mlp", "--optimizer", "adamw", "--output-dir", "run"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_GE(metrics("run").back()["test_accuracy"], 0.973);
  EXPECT_THAT(outcome.peak_bytes, AllOf(Ge(70000 * 784), Le(120'000'000)));
}

TEST_F(Mnist, TheCnnReachesPyTorchsAccuracy) {
  train("run", words("--model cnn --optimizer adamw --epochs 3"));
  EXPECT_GE(metrics("run").back()["test_accuracy"], 0.984);
}

TEST_F(Mnist, RanksThatShareAFolderDownloadOnce) {
  const WebServer mirror(serve_files());
  train("run", {"--data_dir", "new", "--mirror", mirror.url(), "--epochs", "1"}, mpiexec(3));
  EXPECT_THAT(mirror.requests(), SizeIs(4));
  EXPECT_THAT(names_in(folder_ / "new/mnist"), SizeIs(4));
}

TEST_F(Mnist, RanksWithFoldersOfTheirOwnDownloadForEach) {
  const WebServer mirror(serve_files());
  const Words flags{"download", "--mirror", mirror.url(), "--data_dir"};
  const Outcome outcome =
      run(flags + Words{"a", ":", "-n", "2", DDP_PROGRAM} + flags + Words{"b"}, mpiexec(2));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(mirror.requests(), SizeIs(8));
}

TEST_F(Mnist, AfterDownloadNothingNeedsTheNetwork) {
  const WebServer mirror(serve_files());
  const Words flags{"--data_dir", "new", "--mirror", mirror.url(), "--max-steps", "1"};
  EXPECT_EQ(run(Words{"download"} + flags).status, 0);
  fs::remove(folder_ / "new/mnist/t10k-labels-idx1-ubyte.gz");
  EXPECT_EQ(run(Words{"download"} + flags).status, 0);
  train("run", flags);
  EXPECT_THAT(mirror.requests(), SizeIs(5));
}

TEST_F(MnistAndPyTorch, TwentyStepsMatch) {
  python({DDP_TESTS_DIR "/golden/make_golden.py", "data", "."});
  for (const char* model : {"linear", "mlp"}) {
    for (const std::string& recipe : kGoldenRecipes) {
      SCOPED_TRACE(fmt::format("{}, {}", model, recipe));
      const GoldenRun golden(folder_.path(), model, recipe);
      golden.expect_same(train("run", golden.flags() + Words{"--overwrite"}));
    }
  }
}

TEST_F(MnistAndPyTorch, WeightsGoBothWays) {
  train("run", {"--model", "mlp", "--epochs", "1", "--lr", "0.05"}, mpiexec(2));
  const auto scores =
      nlohmann::json::parse(python({DDP_TESTS_DIR "/system/exchange.py", "run/model.safetensors"}));
  const auto expect_score = [&](const std::string& run, const nlohmann::json& score) {
    EXPECT_NEAR(metrics(run).back()["test_loss"], score["loss"], 1e-6);
    EXPECT_EQ(metrics(run).back()["test_accuracy"], score["correct"].get<int>() / 1e4);
  };
  expect_score("run", scores.at("fp32.safetensors"));
  // Labelled with PyTorch's predictions, the test set has no wrong answer.
  EXPECT_THAT(run({"eval", "--checkpoint", "run/model.safetensors", "--data_dir", "predicted"}).out,
              HasSubstr("(10000 of 10000)"));

  ASSERT_EQ(scores.size(), 4);
  for (const auto& [file, score] : scores.items()) {
    SCOPED_TRACE(file);
    train("init",
          {"--model", "mlp", "--init", file, "--lr", "0", "--max-steps", "1", "--overwrite"});
    expect_score("init", score);
  }
  EXPECT_THAT(run({"eval", "--model", "mlp", "--checkpoint", "fp16.safetensors"}).out,
              HasSubstr("(" + scores["fp16.safetensors"]["correct"].dump() + " of"));
  EXPECT_THAT(
      one_error({run({"--model", "mlp", "--hidden", "9,128", "--init", "bf16.safetensors"})}, 2),
      HasSubstr("net.0.weight has shape [256, 784] where the model's has [9, 784]"));
}

}  // namespace
}  // namespace ddp
