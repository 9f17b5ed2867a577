// The commands in the README and the docs, as they stand there. tests/install runs those that
// build.
#include "data/image.h"
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;

std::string page(const char* name) { return read_file(fs::path(DDP_TESTS_DIR) / ".." / name); }

// The first block of shell commands after that heading, or with `all` every one.
std::string commands(const std::string& text, const std::string& heading, bool all = false) {
  std::string found;
  for (size_t at = text.find(heading); (at = text.find("```sh\n", at)) != std::string::npos;) {
    at += 6;
    found += text.substr(at, text.find("```", at) - at);
    if (!all) break;
  }
  EXPECT_THAT(found, HasSubstr("./ddp_mnist")) << heading;
  return found;
}

class Docs : public ProgramTest {
 protected:
  std::string shell(const std::string& script) const {
    fs::create_symlink(DDP_PROGRAM, folder_ / "ddp_mnist");
    const Outcome outcome = Process({"bash", "-ec", script}, folder_.path()).wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
    return outcome.out;
  }
};

TEST_F(Docs, TheGuidesExperiments) {
  const char* mnist = std::getenv("MNIST_DIR");
  if (mnist == nullptr || *mnist == 0) GTEST_SKIP() << "MNIST_DIR is not set";
  fs::remove_all(folder_ / "data");
  fs::create_directory_symlink(fs::absolute(mnist), folder_ / "data");
  EXPECT_THAT(shell(commands(page("docs/guide.md"), "## Experiments", /*all=*/true)),
              HasSubstr("Drift: "));
  EXPECT_LE(largest_difference(read_tensors(folder_ / "runs/one/model.safetensors"),
                               read_tensors(folder_ / "runs/three/model.safetensors")),
            1e-6);
}

TEST_F(Docs, TheReadmeOnYourOwnData) {
  const Dataset set = toy_dataset(10, 4, 8, 2, 1);
  for (int i = 0; i < set.count; ++i) {
    const fs::path own = folder_ / "photos/train" / (i % 2 == 0 ? "cat" : "dog");
    fs::create_directories(own);
    write_file(own / fmt::format("{}.png", i), png_of({1, 4, 8, {set.image(i), set.image(i + 1)}}));
  }
  fs::copy_file(folder_ / "photos/train/cat/0.png", folder_ / "new.jpg");
  EXPECT_THAT(shell(commands(page("README.md"), "## On your own data")),
              testing::ContainsRegex("new.jpg.*(cat|dog)"));
  EXPECT_TRUE(fs::exists(folder_ / "runs/photos/report.html"));
}

using DocsOnSlurm = ClusterTest;

TEST_F(DocsOnSlurm, TheReadmeOnACluster) {
  write_cifar(folder_ / "data/cifar10", {toy_cifar(1025, 1), toy_cifar(7, 2)});
  std::string script = commands(page("README.md"), "## On a cluster");
  script.insert(script.size() - 1, " --epochs 1");  // the last command trains a ResNet
  const Outcome outcome = start(script)->wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("rank 7 of 8: host node2"));
  EXPECT_THAT(outcome.out, HasSubstr("Test loss: "));
  EXPECT_THAT(outcome.err, HasSubstr("model: resnet18"));
}

}  // namespace
}  // namespace ddp
