#include "dist/launcher.h"

#include <sstream>

#include "dist/cores.h"
#include "dist/mpi_library.h"
#include "support/scratch.h"

namespace ddp {
namespace {

using testing::HasSubstr;

// From "NAME=value NAME=value".
Launch detect(const std::string& variables) {
  Environment environment;
  std::istringstream words(variables);
  for (std::string word; words >> word;) {
    environment[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  return detect_launch(environment);
}

TEST(Launcher, FindsKindRankAndSize) {
  const struct {
    const char* variables;
    Launch::Kind kind;
    int rank;
    int size;
  } cases[]{
      {"", Launch::alone, 0, 1},
      {"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1", Launch::srun, 1, 2},
      {"SLURM_STEP_ID=0 SLURM_NTASKS=3 SLURM_PROCID=2", Launch::srun, 2, 3},
      {"SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", Launch::srun, 0, 2},
      {"SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=8 SLURM_PROCID=1", Launch::srun, 1, 2},
      {"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=2 SLURM_PROCID=0", Launch::alone, 0, 1},
      {"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 PMIX_RANK=1", Launch::srun, 1, 2},
      {"SLURM_STEP_ID=0 SLURM_NTASKS=3 SLURM_PROCID=2 RANK=0 WORLD_SIZE=2", Launch::srun, 2, 3},
      {"PMI_RANK=2 PMI_SIZE=4", Launch::mpi, 2, 4},
      {"PMI_RANK=0 PMI_SIZE=1", Launch::alone, 0, 1},
      {"PMI_PORT=login:1 PMI_ID=3", Launch::mpi, 3, 0},
      {"PMI_RANK=3 PMI_SIZE=4 SLURM_STEP_ID=0 SLURM_NTASKS=2 SLURM_PROCID=1", Launch::mpi, 3, 4},
      {"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", Launch::mpi, 1, 2},
      {"RANK=0", Launch::alone, 0, 1},
  };
  for (const auto& expected : cases) {
    const Launch launch = detect(expected.variables);
    EXPECT_THAT(std::tie(launch.kind, launch.rank, launch.size, launch.warning),
                testing::FieldsAre(expected.kind, expected.rank, expected.size, ""))
        << expected.variables;
  }
}

TEST(Launcher, OutsideARealStepRunsAloneAndSaysSo) {
  for (const std::string step : {"", "SLURM_STEP_ID=-5", "SLURM_STEP_ID=4294967291",
                                 "SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1"}) {
    const Launch launch = detect("SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0 " + step);
    EXPECT_EQ(launch.size, 1) << step;
    EXPECT_THAT(launch.warning, HasSubstr("Put srun before")) << step;
  }
}

TEST(Launcher, WarnsInWhatMayBeAnInteractiveShell) {
  EXPECT_THAT(detect("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1").warning,
              HasSubstr("srun --overlap"));
}

TEST(Launcher, LocalTaskZeroOnTheFirstNodeServesWhateverItsRank) {
  const std::string step =
      "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[1-2] "
      "SLURM_LAUNCH_NODE_IPADDR=10.0.0.9 ";
  const Launch server = detect(step + "SLURM_PROCID=2 SLURMD_NODENAME=n1 SLURM_LOCALID=0");
  EXPECT_TRUE(server.serves);
  EXPECT_EQ(server.meeting_host, "n1");
  EXPECT_EQ(server.job, "7.2");
  EXPECT_FALSE(detect(step + "SLURM_PROCID=3 SLURMD_NODENAME=n1 SLURM_LOCALID=1").serves);
  EXPECT_FALSE(detect(step + "SLURM_PROCID=0 SLURMD_NODENAME=n2 SLURM_LOCALID=0").serves);
}

TEST(Launcher, NamesTheVariableThatMakesNoSense) {
  for (const auto& [variables, cause] : std::map<std::string, std::string>{
           {"SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID is not set"},
           {"SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=2", "SLURM_PROCID is '2'"},
           {"SLURM_STEP_NUM_TASKS=4(x2) SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS is '4(x2)'"},
           {"PMI_SIZE=0 PMI_RANK=0", "PMI_SIZE is '0'"},
           {"RANK=1 WORLD_SIZE=2", "only under srun and mpiexec"}}) {
    EXPECT_THAT(refusal([&, &variables = variables] { detect(variables); }), HasSubstr(cause));
  }
}

TEST(NodeList, FirstHost) {
  EXPECT_EQ(first_host("node1"), "node1");
  EXPECT_EQ(first_host("nodeA,nodeB[001,003],nodeC"), "nodeA");
  EXPECT_EQ(first_host("linux[1,2]"), "linux1");
  EXPECT_EQ(first_host("gpu[01-03,07],login"), "gpu01");
  EXPECT_EQ(first_host("rack[2-3]-n[08,10].site"), "rack2-n08.site");
  for (const char* list : {"", ",a", "n[1-2", "n[]", "n[a]"}) {
    EXPECT_THAT(refusal([&] { first_host(list); }), HasSubstr("no node list")) << list;
  }
}

TEST(Cores, RanksShareThoseThatTheyHaveInCommon) {
  const Placement six{"a", {0, 1, 2, 3, 4, 5}};
  EXPECT_EQ(share_of_cores({six}, 0), 6);
  EXPECT_EQ(share_of_cores({six, six, six}, 1), 2);
  EXPECT_EQ(share_of_cores({six, six, six, six}, 3), 1);
  EXPECT_EQ(share_of_cores({six, {"b", six.cores}}, 0), 6);
  EXPECT_EQ(share_of_cores({{"a", {0, 1, 2}}, {"a", {3}}}, 0), 3);
  EXPECT_EQ(share_of_cores({{"a", {0}}, {"a", {0}}}, 0), 1);
}

TEST(MpiLibrary, OnlyOldMpichOnUcxIsLeftWithoutFinalize) {
  EXPECT_TRUE(finalize_may_hang("MPICH Version:\t4.0.2\nMPICH Device:\tch4:ucx\n"));
  EXPECT_TRUE(finalize_may_hang("MPICH Version:      4.1\nMPICH Device:       ch4:ucx\n"));
  EXPECT_FALSE(finalize_may_hang("MPICH Version:\t4.0\nMPICH Device:\tch4:ofi\n"));
  EXPECT_FALSE(finalize_may_hang("MPICH Version:      4.10.0\nMPICH Device:       ch4:ucx\n"));
  EXPECT_FALSE(finalize_may_hang("Open MPI v4.1.4"));
}

}  // namespace
}  // namespace ddp
