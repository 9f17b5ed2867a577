// cuda/minimal.cu: the commands in its head, and its weights against PyTorch's.
#include "system/cluster.h"
#include "system/python.h"

namespace ddp {
namespace {

#ifdef DDP_EMULATED_MINIMAL

using testing::HasSubstr;

// The line of its head that starts with that program.
std::string command_in_head(const std::string& program) {
  const std::string text = read_file(DDP_TESTS_DIR "/../cuda/minimal.cu");
  const size_t first = text.find("//   " + program) + 5;
  return text.substr(first, text.find('\n', first) - first);
}

using Minimal = ProgramTest;

TEST_F(Minimal, BuildsWithTheLineInItsHead) {
  fs::create_directory_symlink(DDP_TESTS_DIR "/../cuda", folder_ / "cuda");
  const std::string path =
      fmt::format("PATH={}:{}:{}", fs::path(DDP_NVCC).parent_path().string(),
                  fs::path(DDP_MPICXX).parent_path().string(), std::getenv("PATH"));
  const Outcome built = Process({path, "sh", "-c", command_in_head("nvcc")}, folder_.path()).wait();
  ASSERT_EQ(built.status, 0) << built;
  EXPECT_EQ(built.err, "");
  EXPECT_THAT(Process({"./ddp_minimal"}, folder_.path()).wait().err, HasSubstr("error: no GPU"));
}

TEST_F(Minimal, MatchesPyTorchWithAShortLastBatch) {
  if (!python_has({"torch"})) GTEST_SKIP() << "needs a PYTHON with torch";
  // The last global batch is of 13, which 3 ranks do not share evenly.
  write_dataset(folder_ / "data", {toy_dataset(205, 28, 28, 10, 1), toy_dataset(1, 28, 28, 10, 2)});
  program_ = {"env", "-u", "CUDA_VISIBLE_DEVICES", DDP_EMULATED_MINIMAL};
  for (const int ranks : {1, 3}) {
    const Words flags = words(fmt::format("--no-shuffle --epochs 2 --batch_size {}", 48 / ranks));
    ASSERT_EQ(run(flags, mpiexec(ranks)).status, 0);
    const double off =
        std::stod(run_python({DDP_TESTS_DIR "/system/minimal.py", "48"}, folder_.path()));
    fmt::print("{} ranks: {:.1e} from PyTorch\n", ranks, off);
    EXPECT_LE(off, 1e-6);
  }
}

using MinimalOnSlurm = ClusterTest;

TEST_F(MinimalOnSlurm, StartsAsItsHeadSaysAndRefusesToTrainApart) {
  const std::string prepare = "ln -s '" DDP_EMULATED_MINIMAL
                              "' ddp_minimal; ln -sfn . data/mnist;"
                              "unset CUDA_VISIBLE_DEVICES;";
  for (const char* launcher : {"srun", "mpiexec"}) {
    const Outcome outcome = start(prepare + command_in_head(launcher))->wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_EQ(occurrences(outcome.out, "Epoch "), 10);
  }
  const Outcome apart = start(prepare + "srun --mpi=none -N2 -n2 ./ddp_minimal")->wait();
  EXPECT_EQ(apart.status, 2);
  EXPECT_THAT(apart.err, HasSubstr("--mpi=pmi2"));
}

#endif

}  // namespace
}  // namespace ddp
