// Under a real SLURM, on two nodes.
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Slurm : public PlainSrunTest {
 protected:
  void SetUp() override {
    if (geteuid() != 0) GTEST_SKIP() << "the SLURM cluster needs root";
    PlainSrunTest::SetUp();
  }

  static Words cluster() { return {DDP_TESTS_DIR "/system/two_node_slurm"}; }

  void expect_one_model(const Words& launcher, int ranks) {
    const Words flags{"--model",  "mlp", "--global-batch-size", "17", "--lr", "0.05",
                      "--epochs", "2"};
    const Outcome outcome = run(flags + Words{"--output-dir", "run"}, cluster() + launcher);
    ASSERT_EQ(outcome.status, 0) << outcome;
    EXPECT_EQ(occurrences(outcome.out, "Epoch "), 2);
    EXPECT_EQ(occurrences(outcome.err, fmt::format(" of {}: host node", ranks)), ranks);
    EXPECT_THAT(outcome.err, AllOf(HasSubstr("host node1"), HasSubstr("host node2"),
                                   HasSubstr("summed through MPI")));
    EXPECT_LE(
        largest_difference(read_tensors(folder_ / "run/model.safetensors"), train("alone", flags)),
        1e-6);
  }
};

TEST_F(Slurm, PlainSrun) { expect_one_model({"srun", "-N2", "-n2"}, 2); }

TEST_F(Slurm, PlainSrunWithUnevenNodes) { expect_one_model({"srun", "-N2", "-n5"}, 5); }

TEST_F(Slurm, SrunWithPmi2) { expect_one_model({"srun", "--mpi=pmi2", "-N2", "-n3"}, 3); }

TEST_F(Slurm, MpiexecInAnAllocation) { expect_one_model({"salloc", "-N2", "-n4", DDP_MPIEXEC}, 4); }

TEST_F(Slurm, AStepSmallerThanItsJob) {
  expect_one_model({"salloc", "-N2", "-n8", "srun", "--preserve-env", "-N2", "-n2"}, 2);
}

TEST_F(Slurm, RankZeroOnTheSecondNode) {
  write_file(folder_ / "hosts", "node2\nnode1\nnode1\n");
  expect_one_model({"env", "SLURM_HOSTFILE=hosts", "srun", "--distribution=arbitrary", "-n3"}, 3);
}

TEST_F(Slurm, ABatchScriptWithoutSrunRunsAloneAndWarns) {
  const Words sbatch{"sbatch", "--wait", "-N2", "-n4", "--output=log", "--wrap"};
  const Outcome outcome =
      Process(cluster() + sbatch + Words{shell_word(DDP_PROGRAM)}, folder_.path()).wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(read_file(folder_ / "log"),
              AllOf(HasSubstr("Put srun before"), HasSubstr("rank 0 of 1"), HasSubstr("Epoch 9")));
}

TEST_F(Slurm, BadFlagsAreNamedBeforeSlurmKillsTheStep) {
  const Outcome outcome = run({"--epoch", "3"}, cluster() + Words{"srun", "-K", "-N2", "-n6"});
  EXPECT_NE(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.err, "--epoch is no flag"), 1) << outcome;
}

TEST_F(Slurm, AShortFileEndsEveryTaskWithStatusTwo) {
  fs::resize_file(folder_ / "data/t10k-labels-idx1-ubyte.gz", 20);
  const Outcome outcome =
      run({}, cluster() + Words{"srun", "-N2", "-n3", "sh", "-c", R"("$0"; echo status $?)"});
  EXPECT_EQ(outcome.out, "status 2\nstatus 2\nstatus 2\n");
  EXPECT_EQ(occurrences(outcome.err, "t10k-labels-idx1-ubyte.gz is a gzip file that is cut"), 1);
}

}  // namespace
}  // namespace ddp
