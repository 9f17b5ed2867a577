// Launchers that need no Python, and the scripts in jobs/, on a real SLURM of two nodes.
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;

using Slurm = ClusterTest;

TEST_F(Slurm, SrunWithEachMpiPluginAndLayout) {
  expect_one_model({
      {R"(srun -N2 -n2 ./ddp_mnist "$@")", "srun", "node1 node2"},
      {R"(srun -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
      {R"(srun --mpi=pmi2 -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
      {R"(srun --mpi=pmix -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
      {R"(srun -N2 -n3 --distribution=cyclic ./ddp_mnist "$@")", "srun", "node1 node2 node1"},
      {R"(printf '%s\n' node2 node1 node1 >hosts
          SLURM_HOSTFILE=hosts srun --distribution=arbitrary -n3 ./ddp_mnist "$@")",
       "srun", "node2 node1 node1"},
      {R"(RANK=0 WORLD_SIZE=5 srun -N2 -n2 ./ddp_mnist "$@")", "srun", "node1 node2"},
  });
}

TEST_F(Slurm, StepsWithinAJob) {
  expect_one_model({
      {R"(salloc -N2 -n8 srun --preserve-env -N2 -n2 ./ddp_mnist "$@")", "srun", "node1 node2"},
      {R"(sbatch_and_wait -N2 -n2 --wrap "srun ./ddp_mnist $* && srun ./ddp_mnist $*")", "srun",
       "node1 node2", 2},
      // The second program of a task has the same job and step as the first.
      {R"(srun -N2 -n3 sh -c "./ddp_mnist download && ./ddp_mnist $*")", "srun",
       "node1 node1 node2"},
      {R"(srun --mpi=pmi2 -N2 -n3 sh -c "./ddp_mnist download && ./ddp_mnist $*")", "srun",
       "node1 node1 node2"},
  });
}

// Each rank 1 holds back until both ranks 0 listen, so the two rendezvous overlap.
TEST_F(Slurm, TwoJobsOrStepsRendezvousOnTheSameNodesAtOnce) {
  write_file(folder_ / "late", R"sh(
      while [ $SLURM_PROCID = 1 ] && [ ! -e both ]; do sleep 0.05; done
      ./ddp_mnist "$@" &
      while [ $SLURM_PROCID = 0 ] && [ ! -e both ]; do
        if ss -ltnp | grep -q "pid=$!,"; then touch listens.$!; fi
        if [ "$(ls | grep -c listens)" = 2 ]; then touch both; fi
        sleep 0.05
      done
      wait $!)sh");
  write_file(folder_ / "twice", R"(
      srun --overlap -N2 -n2 sh ../late "$@" &
      srun --overlap -N2 -n2 sh ../late "$@" && wait $!)");
  expect_one_model({{R"(sh ../twice "$@")", "srun", "node1 node2", 2},
                    {R"(salloc -N2 -n2 sh ../twice "$@")", "srun", "node1 node2", 2}});
}

TEST_F(Slurm, Mpiexec) {
  expect_one_model({
      {R"("$MPIEXEC" -n 2 ./ddp_mnist "$@")", "mpi", "login login"},
      {R"(salloc -N2 --ntasks-per-node=2 "$MPIEXEC" ./ddp_mnist "$@")", "mpi",
       "node1 node1 node2 node2"},
  });
}

TEST_F(Slurm, BareVariablesByIpv4AndIpv6) {
  const auto at = [](const char* address, int port) {
    return Way{fmt::format(R"(MASTER_ADDR='{}' MASTER_PORT={} srun -N2 -n3 bash -c '
                   export RANK=$SLURM_PROCID WORLD_SIZE=3 LOCAL_RANK=$SLURM_LOCALID
                   export NODE_RANK=$SLURM_NODEID LOCAL_WORLD_SIZE=$((2 - SLURM_NODEID))
                   unset ${{!SLURM*}}
                   exec ./ddp_mnist "$@"' bash "$@")",
                           address, port),
               "env", "node1 node1 node2"};
  };
  expect_one_model({at("10.64.0.1", 29500), at("fd64::1", 29501), at("[fd64::1]", 29502)});
}

TEST_F(Slurm, NodesWhoseOwnNameIsLoopback) {
  start_cluster({"--loopback-names"});
  EXPECT_THAT(start("srun -w node1 getent hosts node1")->wait().out, HasSubstr("127.0.1.1"));
  expect_one_model({
      {R"(srun -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
      {R"(srun --mpi=pmi2 -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
      {R"(srun -N2 -n2 ./ddp_mnist launch -- "$@")", "launch", "node1 node2"},
  });
}

TEST_F(Slurm, NodesWithDockersBridge) {
  start_cluster({"--docker-bridges"});
  const auto logs = expect_one_model({
      {R"(srun -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
      {R"(srun --mpi=pmi2 -N2 -n2 ./ddp_mnist "$@")", "srun", "node1 node2"},
      {R"(salloc -N2 -n2 "$MPIEXEC" env -u SLURM_STEP_NODELIST ./ddp_mnist "$@")", "mpi",
       "node1 node2"},
  });
  EXPECT_THAT(logs, testing::Each(HasSubstr("MPI between nodes uses eth0\n")));
  // The user's choice stands, even the one that fails.
  EXPECT_NE(start("UCX_NET_DEVICES=docker0 srun -K -N2 -n2 ./ddp_mnist --timeout 5")->wait().status,
            0);
}

TEST_F(Slurm, AJobIsNoPartOfTheStepThatSubmittedIt) {
  const auto from_a_step = [](const std::string& submit) {
    return R"(srun -N2 -n2 bash -c '[ $SLURM_PROCID = 1 ] || )" + submit + R"(' bash "$@")";
  };
  expect_one_model({
      {from_a_step(R"(sbatch_and_wait -w node1 -N1 --wrap "./ddp_mnist $*")"), "none", "node1"},
      {from_a_step(R"(sbatch_and_wait -N2 -n2 --wrap "srun ./ddp_mnist $*")"), "srun",
       "node1 node2"},
      {from_a_step(R"(salloc -N1 ./ddp_mnist "$@")"), "none", "node1"},
  });
}

TEST_F(Slurm, TheAdviceForOneTaskANodeWorks) {
  const std::string job = R"(sbatch_and_wait -N2 -n4 --wrap "srun {} ./ddp_mnist launch -- $*")";
  const Outcome crowded = start(fmt::format(fmt::runtime(job), "-n4"))->wait();
  EXPECT_THAT(crowded.out, HasSubstr("Give srun --ntasks=$SLURM_NNODES."));
  expect_one_model(
      {{fmt::format(fmt::runtime(job), R"(--ntasks=\$SLURM_NNODES)"), "launch", "node1 node2"}});
}

TEST_F(Slurm, LaunchAsAStepForEachNode) {
  write_file(folder_ / "steps", R"(
      srun -N1 -n1 -w node2 ./ddp_mnist launch --nnodes 2 --nproc-per-node 2 -- "$@" &
      srun -N1 -n1 -w node1 ./ddp_mnist launch --nnodes 2 --nproc-per-node 2 -- "$@" && wait $!)");
  expect_one_model({{R"(salloc -N2 -n2 sh ../steps "$@")", "launch", "node1 node1 node2 node2"}});
}

TEST_F(Slurm, JobScripts) {
  const std::string eight = "node1 node1 node1 node1 node2 node2 node2 node2";
  const auto logs = expect_one_model({
      {R"(sbatch_and_wait jobs/staged-data.sbatch "$@"
          srun -N2 sh -c '! ls $TMPDIR | grep ddp_mnist-')",
       "srun", eight},
      {R"(sbatch_and_wait jobs/one-node.sbatch "$@")", "srun", "node1 node1 node1 node1"},
      {R"(sbatch_and_wait jobs/many-nodes.sbatch "$@")", "srun", eight},
      {R"(sbatch_and_wait jobs/cpu.sbatch "$@")", "srun", eight},
      {R"(sbatch_and_wait jobs/launch.sbatch "$@")", "launch", eight},
  });
  EXPECT_THAT(logs[0], HasSubstr("from /run/slurm-test/tmp/ddp_mnist-"));
}

TEST_F(Slurm, CheckCrossesTheNodes) {
  const Outcome outcome = start("srun -N2 -n2 ./ddp_mnist check --json")->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  const auto report = nlohmann::json::parse(outcome.out);
  EXPECT_EQ(report["ok"], true);
  EXPECT_EQ(report["ranks"][0]["host"], "node1");
  EXPECT_EQ(report["ranks"][1]["host"], "node2");
  EXPECT_EQ(report["links"].size(), 2);
  EXPECT_GT(report["bus_bandwidth"], 0);
}

TEST_F(Slurm, ABatchScriptWithoutSrunRunsAloneAndWarns) {
  const auto logs =
      expect_one_model({{R"(sbatch_and_wait -N2 -n4 --wrap "./ddp_mnist $*")", "none", "node1"}});
  EXPECT_THAT(logs[0], HasSubstr("Put srun before"));
}

TEST_F(Slurm, BadFlagsAreNamedBeforeSlurmKillsTheStep) {
  const Outcome outcome = start("srun -K -N2 -n6 ./ddp_mnist --epoch 3")->wait();
  EXPECT_NE(outcome.status, 0);
  EXPECT_EQ(occurrences(outcome.err, "--epoch is no flag"), 1) << outcome;
}

TEST_F(Slurm, AShortFileEndsEveryTaskWithStatusTwo) {
  fs::resize_file(folder_ / "data/t10k-labels-idx1-ubyte.gz", 20);
  const Outcome outcome = start("srun -N2 -n3 sh -c './ddp_mnist; echo status $?'")->wait();
  EXPECT_EQ(outcome.out, "status 2\nstatus 2\nstatus 2\n");
  EXPECT_EQ(occurrences(outcome.err, "t10k-labels-idx1-ubyte.gz is a gzip file that is cut"), 1);
}

class OpenMpi : public ClusterTest {
 protected:
  void SetUp() override {
    if (!fs::exists(DDP_OPEN_MPI_PROGRAM)) GTEST_SKIP() << "needs Debian's MPICH and Open MPI";
    program_ = {DDP_OPEN_MPI_PROGRAM};
    ClusterTest::SetUp();
  }
};

TEST_F(OpenMpi, TrainsUnderMpirunAndPmix) {
  expect_one_model({
      {R"(mpirun.openmpi -n 2 ./ddp_mnist "$@")", "mpi", "login login"},
      {R"(salloc -N2 --ntasks-per-node=2 mpirun.openmpi ./ddp_mnist "$@")", "mpi",
       "node1 node1 node2 node2"},
      {R"(srun --mpi=pmix -N2 -n3 ./ddp_mnist "$@")", "srun", "node1 node1 node2"},
  });
}

TEST_F(OpenMpi, OtherPairingsAreRefused) {
  const auto refused = [this](const std::string& line, const char* why, int status = 2) {
    const Outcome outcome = start(line, {DDP_PROGRAM})->wait();
    EXPECT_EQ(outcome.status, status) << line << "\n" << outcome;
    EXPECT_THAT(outcome.err, HasSubstr(why)) << line;
    EXPECT_EQ(occurrences(outcome.out, "Epoch "), 0) << line;
  };
  refused("srun -N2 -n2 ./ddp_mnist", "this build uses Open MPI");
  // Some builds of Open MPI speak PMI-2, so here it is left to the library to refuse.
  refused("srun --mpi=pmi2 -N2 -n2 ./ddp_mnist", "SLURM's PMIx support", 1);
  refused("./ddp_mnist launch --nproc-per-node 2", "this build uses Open MPI");
  refused(R"("$MPIEXEC" -n 2 ./ddp_mnist)", "started 2 ranks, but MPI sees 1");
  refused(R"(mpirun.openmpi -n 2 "$1")", "started 2 ranks, but MPI sees 1");
}

}  // namespace
}  // namespace ddp
