// On real MNIST: MNIST_DIR names a folder with the four official files. PYTHON names a Python that
// has torch and safetensors.
#include "support/golden.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::Ge;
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

  std::string python(const Words& arguments) const {
    const Outcome outcome =
        Process(Words{std::getenv("PYTHON")} + arguments, folder_.path()).wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
    return outcome.out;
  }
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
    for (const char* recipe : {"sgd", "momentum", "adam", "adamw"}) {
      SCOPED_TRACE(fmt::format("{}, {}", model, recipe));
      const GoldenRun golden(folder_.path(), model, recipe);
      golden.expect_same(train("run", golden.flags() + Words{"--overwrite"}));
    }
  }
}

TEST_F(MnistAndPyTorch, TheTwinLoadsTheModelAndScoresTheSame) {
  train("run", {"--model", "mlp", "--epochs", "1", "--lr", "0.05"}, mpiexec(2));
  const std::string loss = python({DDP_TESTS_DIR "/system/score_mlp.py", "run/model.safetensors"});
  EXPECT_NEAR(std::stod(loss), metrics("run").back()["test_loss"], 1e-6);
}

}  // namespace
}  // namespace ddp
