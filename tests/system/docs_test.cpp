// The commands in the README and the docs, as they stand there. tests/install runs those that
// build.
#include <regex>

#include "app/data/image.h"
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
    return outcome.out + outcome.err;
  }
};

TEST_F(Docs, TheGuidesExperiments) {
  const char* mnist = std::getenv("MNIST_DIR");
  if (mnist == nullptr || *mnist == 0) GTEST_SKIP() << "MNIST_DIR is not set";
  fs::remove_all(folder_ / "data");
  fs::create_directory_symlink(fs::absolute(mnist), folder_ / "data");
  EXPECT_THAT(shell(commands(page("docs/guide.md"), "## Experiments", /*all=*/true)),
              testing::AllOf(
                  HasSubstr("Drift: "),
                  testing::ContainsRegex("gradients are all-reduced[^\n]*\noutput: runs/three")));
  EXPECT_LE(largest_difference(read_tensors(folder_ / "runs/one/model.safetensors"),
                               read_tensors(folder_ / "runs/three/model.safetensors")),
            1e-6);
  EXPECT_EQ(read_tensors(folder_ / "runs/exact-one/model.safetensors"),
            read_tensors(folder_ / "runs/exact-three/model.safetensors"));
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

// The hub's cache holds a stand-in for the pretrained model, which takes small images.
TEST_F(DocsOnSlurm, TheReadmeOnYourOwnData) {
  const Dataset set = toy_cifar(12, 1);
  for (int i = 0; i < set.count; ++i) {
    const fs::path own = folder_ / "photos" / std::array{"cat", "dog", "fox"}[i % 3];
    fs::create_directories(own);
    write_file(own / fmt::format("{}.png", i),
               png_of({3, 32, 32, {set.image(i), set.image(i + 1)}}));
  }
  const fs::path cache = folder_ / "hf/hub/models--timm--resnet18.a1_in1k";
  const Outcome pretraining =
      run(words("--data_dir photos --model resnet18 --classes 1000 --max-steps 1 --output-dir") +
          Words{cache / "snapshots/0"});
  ASSERT_EQ(pretraining.status, 0) << pretraining;
  write_file(cache / "snapshots/0/config.json",
             R"({"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg":
                 {"input_size": [3, 32, 32], "mean": [0.5], "std": [0.25]}})");
  fs::create_directory(cache / "refs");
  write_file(cache / "refs/main", "0");

  const std::string script =
      std::regex_replace(commands(page("README.md"), "## On your own data"),
                         std::regex(R"(--time-limit \d+)"), "--time-limit 0.001 || [ $$? = 75 ]");
  const Outcome outcome = start(
                              "export HF_HOME=$PWD/../hf HF_HUB_OFFLINE=1; ln -s ../photos; "
                              "cp photos/cat/0.png new.jpg\n" +
                              script)
                              ->wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, HasSubstr("rank 1 of 2: host node2"));
  EXPECT_THAT(outcome.err, HasSubstr("a new one is drawn for these 3"));
  const std::string metrics = read_file(root_of(0) / "runs/photos/metrics.jsonl");
  EXPECT_THAT(metrics, testing::EndsWith("\"world_size\":1}\n"));
  EXPECT_THAT(outcome.out, testing::ContainsRegex("new.jpg.*(cat|dog|fox)"));
  EXPECT_TRUE(fs::exists(root_of(0) / "runs/photos/report.html"));
}

}  // namespace
}  // namespace ddp
