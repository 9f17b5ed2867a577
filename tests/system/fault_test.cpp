// Faults among ranks 0 and 1 on node1, and 2 and 3 on node2. SLURM kills nobody here, so the
// survivors must end by themselves.
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class NodeFault : public ClusterTest {
 protected:
  // The log of each rank that ends, which closes with its status.
  using Logs = std::vector<std::string>;

  // Starts an endless run, and does `fault` once it trains. `absent` is a rank that never starts.
  // Ranks report through files, since srun may be cut off from them.
  std::unique_ptr<Process> start_run(const std::string& mpi, const std::string& fault, int timeout,
                                     int ending, int absent = -1) {
    write_file(folder_ / "task", R"(
        [ $SLURM_PROCID != $ABSENT ] || exit 0
        "$@" >log.$SLURM_PROCID 2>&1 &
        echo $! >pid.$SLURM_PROCID
        wait $!
        status=$?
        echo status $status >>log.$SLURM_PROCID
        exit $status)");
    return start(fmt::format(R"(
        ABSENT={} srun --mpi={} -N2 --ntasks-per-node=2 sh ../task \
          ./ddp_mnist --device cpu --epochs 1000000 --timeout {} &
        until grep -Eqs '^(Epoch 1,|status)' log.*; do sleep 0.05; done
        {}
        until [ $(grep -l ^status log.* | wc -l) -ge {} ]; do sleep 0.05; done
        for rank in 0 1 2 3; do cat log.$rank || true; printf '\0'; done)",
                             absent, mpi, timeout, fault, ending));
  }

  static Logs logs_of(Process& run) {
    const Outcome outcome = run.wait();
    EXPECT_EQ(outcome.status, 0) << outcome;
    Logs logs(4);
    std::istringstream all(outcome.out);
    for (std::string& log : logs) std::getline(all, log, '\0');
    return logs;
  }

  static void expect_to_say(const Logs& logs, const std::vector<int>& ranks,
                            const std::string& text) {
    for (const int rank : ranks) {
      EXPECT_THAT(logs[rank], AllOf(HasSubstr(text), testing::EndsWith("status 1\n"))) << rank;
    }
  }

  // Long enough for a busy machine to start all ranks.
  static constexpr int kTimeout = 6;
};

TEST_F(NodeFault, AKilledRankIsNamedWithoutATimeOut) {
  for (const char* mpi : {"none", "pmi2"}) {
    SCOPED_TRACE(mpi);
    const auto first = start_run(mpi, "kill -KILL $(<pid.0)", 10000, 4);
    const auto last = start_run(mpi, "kill -KILL $(<pid.3)", 10000, 4);
    expect_to_say(logs_of(*first), {1, 2, 3}, "lost rank 0 on node1");
    expect_to_say(logs_of(*last), {0, 1, 2}, "lost rank 3 on node2");
  }
}

TEST_F(NodeFault, AFrozenRankIsNamedAndKilled) {
  const auto first = start_run("none", "kill -STOP $(<pid.0); wait || true", kTimeout, 4);
  const auto last = start_run("pmi2", "kill -STOP $(<pid.3); wait || true", kTimeout, 4);
  const std::array logs{logs_of(*first), logs_of(*last)};
  expect_to_say(logs[0], {1, 2, 3}, "lost rank 0 on node1: silent");
  expect_to_say(logs[1], {0, 1, 2}, "lost rank 3 on node2: silent");
  for (const std::string& frozen : {logs[0][0], logs[1][3]}) {
    EXPECT_THAT(frozen, testing::EndsWith("status 137\n"));
  }
}

TEST_F(NodeFault, ARankThatNeverStartsEndsTheOthers) {
  const auto first = start_run("none", "", kTimeout, 3, 0);
  const auto last = start_run("none", "", kTimeout, 3, 3);
  const auto pmi2 = start_run("pmi2", "", kTimeout, 3, 3);
  expect_to_say(logs_of(*first), {1, 2, 3}, "found no rendezvous at node1");
  expect_to_say(logs_of(*last), {0, 1, 2}, "rank 3 on node2 did not come");
  // There the ranks wait within MPI_Init, which does not tell for whom.
  expect_to_say(logs_of(*pmi2), {0, 1, 2}, "One has not started");
}

TEST_F(NodeFault, EachSideOfALinkThatGoesDownNamesTheOther) {
  const auto plain = start_run("none", "touch ../training", kTimeout, 4);
  const auto pmi2 = start_run(
      "pmi2", "until [ -e ../training ]; do sleep 0.05; done; ip link set node2 down", kTimeout, 4);
  for (const Logs& logs : {logs_of(*plain), logs_of(*pmi2)}) {
    expect_to_say(logs, {0, 1}, "lost rank 2, 3 on node2: silent");
    expect_to_say(logs, {2, 3}, "lost rank 0 on node1: silent");
  }
}

}  // namespace
}  // namespace ddp
