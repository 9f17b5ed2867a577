#pragma once

#include "support/program.h"

namespace ddp {

// Tests on the cluster of two_node_slurm. Starting it and its jobs is mostly waiting, so a test
// starts it once and runs several jobs at a time.
class ClusterTest : public PlainSrunTest {
 protected:
  // One way to start the ranks.
  struct Way {
    std::string line;      // for start(); its "$@" holds the training flags
    std::string launcher;  // as start-up names it
    std::string hosts;     // of the ranks, in their order
    int runs = 1;          // how many times the line trains
  };

  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "the SLURM cluster needs root";
    PlainSrunTest::SetUp();
  }

  void start_cluster(const Words& options = {}) {
    // The cluster ends with the test, even if that is killed.
    cluster_.emplace(
        Words{"setpriv", "--pdeathsig", "KILL", DDP_TESTS_DIR "/system/two_node_slurm"} + options +
            Words{"sh", "-c", "echo the cluster is up; sleep infinity"},
        folder_.path());
    cluster_->wait_for_output("the cluster is up");
  }

  // Runs a line of bash on the login host, in a new folder that looks like the repository's root.
  std::unique_ptr<Process> start(const std::string& line, const Words& arguments = {}) {
    if (!cluster_) start_cluster();
    const fs::path root = root_of(lines_started_++);
    fs::create_directory(root);
    fs::create_symlink(program_[0], root / "ddp_mnist");
    fs::create_symlink(folder_ / "data", root / "data");
    for (const char* name : {"bench", "jobs"})
      fs::create_symlink(fs::path(DDP_TESTS_DIR) / ".." / name, root / name);
    const std::string id = std::to_string(cluster_->id());
    const Words enter{"nsenter", "--target", id,      "--mount",
                      "--net",   "--uts",    "--ipc", "--pid=/proc/" + id + "/ns/pid_for_children"};
    const Words variables{"SLURM_CONF=/run/slurm-test/slurm.conf", "TMPDIR=/run/slurm-test/tmp",
                          "MPIEXEC=" DDP_MPIEXEC,
                          "PATH=" + tools_ + DDP_TESTS_DIR "/system:" + std::getenv("PATH")};
    return std::make_unique<Process>(enter + Words{"env", "-C", root} + variables +
                                         Words{"bash", "-ec", line, "bash"} + arguments,
                                     root);
  }

  // Starts them all at once. Each must form one world, which trains the model that one rank would.
  // Returns what each printed.
  std::vector<std::string> expect_one_model(const std::vector<Way>& ways) {
    const Words flags =
        words("--device cpu --model mlp --hidden 16 --lr 0.05 --epochs 2 --global-batch-size 17");
    const int first = lines_started_;
    std::vector<std::unique_ptr<Process>> jobs(ways.size());
    for (size_t i = 0; i < ways.size(); ++i) jobs[i] = start(ways[i].line, flags);
    const Tensors alone = train("alone", flags);

    std::vector<std::string> logs;
    for (size_t i = 0; i < ways.size(); ++i) {
      const Outcome outcome = jobs[i]->wait();
      SCOPED_TRACE(testing::Message() << ways[i].line << "\n" << outcome);
      EXPECT_EQ(outcome.status, 0);
      expect_one_world(logs.emplace_back(outcome.out + outcome.err), ways[i]);
      int models = 0;
      for (const auto& file : fs::recursive_directory_iterator(root_of(first + i))) {
        if (file.path().filename() != "model.safetensors") continue;
        ++models;
        EXPECT_LE(largest_difference(read_tensors(file), alone), 1e-6);
      }
      EXPECT_EQ(models, ways[i].runs);
    }
    return logs;
  }

  // Where the n-th line runs.
  fs::path root_of(size_t line) const { return folder_ / std::to_string(line); }

  std::string tools_;  // goes before the PATH

 private:
  static void expect_one_world(const std::string& log, const Way& way) {
    const Words hosts = words(way.hosts);
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      const std::string row =
          fmt::format("rank {} of {}: host {},", rank, hosts.size(), hosts[rank]);
      EXPECT_EQ(occurrences(log, row), way.runs) << row;
    }
    EXPECT_EQ(occurrences(log, "Epoch "), 2 * way.runs);
    EXPECT_THAT(log, testing::HasSubstr("launcher: " + way.launcher));
  }

  std::optional<Process> cluster_;
  int lines_started_ = 0;
};

}  // namespace ddp
