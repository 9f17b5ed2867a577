// Starting without SLURM or mpiexec, and ending when a rank does not play its part.
#include <sched.h>

#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "engine/core/stopwatch.h"
#include "engine/core/text.h"
#include "engine/launch/host.h"
#include "engine/launch/mpi_library.h"
#include "engine/launch/socket.h"
#include "support/program.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const Words kForEver{"--epochs", "2000000000"};

class Variables : public PlainSrunTest {
 protected:
  std::unique_ptr<Process> start(int rank, int ranks, const Words& flags = {},
                                 const Words& variables = {}) {
    return std::make_unique<Process>(
        rank_variables(port_, rank, ranks) + variables + program_ + flags, folder_.path());
  }

  int port_ = free_port();
};

using Faults = Variables;
using LaunchCommand = PlainSrunTest;

void expect_world_of(int ranks, const Outcome& first) {
  EXPECT_EQ(first.status, 0) << first;
  EXPECT_EQ(occurrences(first.err, fmt::format(" of {}: host", ranks)), ranks) << first;
}

auto names_lost(int rank) {
  return HasSubstr(fmt::format("lost rank {} on {}", rank, host_name()));
}

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    std::ifstream stat(entry.path() / "stat");
    pid_t id = 0;
    pid_t its_parent = 0;
    std::string word;
    if (stat >> id >> word >> word >> its_parent && its_parent == parent) children.push_back(id);
  }
  return children;
}

bool is_running(pid_t id) {
  std::ifstream stat(fmt::format("/proc/{}/stat", id));
  std::string state;
  return stat >> state >> state >> state && state != "Z";
}

TEST_F(Variables, FormOneWorldByIpv4AndIpv6) {
  const Words flags{"--global-batch-size", "16", "--epochs", "1", "--overwrite"};
  const Tensors alone = train("run", flags);
  for (const std::string host : {"127.0.0.1", "127.0.1.1", "localhost", "::1", "[::1]"}) {
    const Words variables{"MASTER_ADDR=" + host};
    const auto second = start(1, 2, flags, variables);
    EXPECT_LE(largest_difference(train("run", flags, rank_variables(port_, 0, 2, host)), alone),
              1e-6);
    EXPECT_EQ(metrics("run").back()["world_size"], 2) << host;
    EXPECT_EQ(second->wait().status, 0);
  }
}

TEST_F(Variables, StaleOnesAreNamedAndIgnored) {
  program_ = Words{"RANK=0", "WORLD_SIZE=2", "PMI_FD=77", "PMI_RANK=0", "PMI_SIZE=1"} + program_;
  const Outcome first = run_ranks({{}, {}, {}})[0];
  expect_world_of(3, first);
  EXPECT_THAT(first.err, AllOf(HasSubstr("launcher: srun\n"),
                               HasSubstr("warning: ignored RANK=0 WORLD_SIZE=2 PMI_RANK=0")));
  expect_world_of(1, run({"--launcher", "none"}));
}

TEST_F(Variables, OfAnotherSchedulerGiveOneWorldOrTheCause) {
  const auto on = [&](const std::string& host) {
    return Words{R"(SM_HOSTS=["localhost", "b"])", "SM_CURRENT_HOST=" + host,
                 fmt::format("MASTER_PORT={}", port_)};
  };
  Process second(on("b") + program_, folder_.path());
  expect_world_of(2, run({}, on("localhost")));
  EXPECT_EQ(second.wait().status, 0);

  // An MPI that speaks PMIx has an error of its own for a server that is not there.
  if (!finalize_may_hang(mpi_library())) {
    GTEST_SKIP() << "the rest needs an MPICH that ignores PMIx";
  }
  EXPECT_THAT(one_error({run({}, words("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2"))}, 2),
              HasSubstr("started 2 ranks, but MPI sees 1"));
  EXPECT_THAT(one_error({run({}, {"PMIX_RANK=1"})}, 2), HasSubstr("started at least 2 ranks"));
  EXPECT_THAT(run({}, {"PMIX_RANK=0"}).err, HasSubstr("warning: MPI sees 1 rank"));
}

TEST_F(Variables, IntelMpisOwnDoNotLeadPastTheRendezvous) {
  const Words intel{"I_MPI_PMI_LIBRARY=/usr/lib/libpmi2.so", "I_MPI_PMI=pmi2",
                    "LD_PRELOAD=" DDP_FAULTY_MPI};
  const auto second = start(1, 2, {}, intel);
  expect_world_of(2, start(0, 2, {}, intel)->wait());
}

TEST_F(Variables, ALowLimitOfOpenFilesIsNamedByEveryRank) {
  program_ = words("prlimit --nofile=24") + program_;
  for (const Outcome& rank : run_ranks({{}, {}})) {
    EXPECT_THAT(one_error({rank}, 2), HasSubstr("needs 50 open files, and `ulimit -Hn` allows 24"));
  }
}

TEST_F(Variables, ClosedStreamsEndNoRun) {
  int runs = 0;
  for (const std::string closed : {">&-", "2>&-", "<&- >&- 2>&-"}) {
    program_ = {"sh", "-c", R"(exec "$0" "$@" )" + closed, DDP_PROGRAM};
    const Words flags{"--epochs", "2", "--output-dir", std::to_string(++runs)};
    for (const Outcome& rank : run_ranks({flags, flags})) EXPECT_EQ(rank.status, 0) << closed;
    EXPECT_EQ(metrics(flags[3]).size(), 2) << closed;
  }
}

TEST_F(Variables, StrangersAndRanksWithoutTheTokenHarmNoJob) {
  const Words token{"DDP_MNIST_TOKEN=a secret"};
  const auto first = start(0, 2, {}, token);
  const auto impostor = start(1, 2, {}, {"LOCAL_RANK=0"});
  const auto other_job = start(1, 2, {"--port", std::to_string(port_), "--timeout", "1"},
                               token + Words{"MASTER_PORT=1"});
  std::vector<LineSocket> silent;
  std::minstd_rand random;
  while (silent.size() < 600) {
    LineSocket stranger(connect_to("127.0.0.1", port_));
    if (!stranger.read(60)) continue;
    std::string garbage(silent.size() % 2 * 100000, '\0');
    for (char& c : garbage) c = static_cast<char>(random() | 0x80);
    if (!garbage.empty()) stranger.send(garbage);
    silent.push_back(std::move(stranger));
  }
  // It holds on to few of them, so its memory is bounded.
  EXPECT_LT(names_in(fmt::format("/proc/{}/fd", first->id())).size(), 290);
  EXPECT_THAT(one_error({other_job->wait()}, 1), HasSubstr("found no rendezvous"));

  const auto second = start(1, 2, {}, token);
  expect_world_of(2, first->wait());
  EXPECT_EQ(second->wait().status, 0);
}

TEST_F(Variables, ARankWithAnotherTokenIsToldSo) {
  const auto first = start(0, 2, {}, {"DDP_MNIST_TOKEN=one"});
  EXPECT_THAT(one_error({start(1, 2, {}, {"DDP_MNIST_TOKEN=two"})->wait()}, 2),
              HasSubstr("another DDP_MNIST_TOKEN"));
}

TEST_F(Variables, DuplicateRanksAreRefusedWithoutWaitingForTheTimeOut) {
  std::vector<std::unique_ptr<Process>> ranks;
  for (const int rank : {0, 0, 1, 1}) ranks.push_back(start(rank, 3));

  // One that comes when its job has started.
  port_ = free_port();
  const auto first = start(0, 2, kForEver);
  const auto second = start(1, 2, kForEver);
  first->wait_for_output("Epoch 1");
  ranks.push_back(start(1, 2));

  for (const auto& rank : ranks) {
    EXPECT_THAT(one_error({rank->wait()}, 2),
                AllOf(testing::ContainsRegex("duplicate|came twice"), HasSubstr("its own RANK")));
  }
  EXPECT_TRUE(is_running(first->id()));
}

TEST_F(Faults, AKilledRankIsNamedByEveryOther) {
  for (const int lost : {0, 1}) {
    const auto ranks = start_ranks({kForEver, kForEver, kForEver});
    ranks[0]->wait_for_output("Epoch 1");
    kill(ranks[lost]->id(), SIGKILL);
    for (const int survivor : {1 - lost, 2}) {
      EXPECT_THAT(one_error({ranks[survivor]->wait()}, 1), names_lost(lost));
    }
  }
}

TEST_F(Faults, AFrozenOrAbsentRankIsNamedByEveryOther) {
  const Words flags = kForEver + Words{"--timeout", "5"};
  const auto first = start(0, 3, flags);
  const auto third = start(2, 3, flags);
  const std::array jobs{start_ranks({flags, flags, flags}), start_ranks({flags, flags, flags})};
  for (const int frozen : {0, 1}) {
    jobs[frozen][0]->wait_for_output("Epoch 1");
    kill(jobs[frozen][frozen]->id(), SIGSTOP);
  }
  for (const int frozen : {0, 1}) {
    for (const int survivor : {1 - frozen, 2}) {
      EXPECT_THAT(one_error({jobs[frozen][survivor]->wait()}, 1),
                  AllOf(names_lost(frozen), HasSubstr("silent for 5 s")));
    }
  }
  for (const int frozen : {0, 1}) EXPECT_EQ(jobs[frozen][frozen]->wait().status, 128 + SIGKILL);
  for (Process* rank : {first.get(), third.get()}) {
    EXPECT_THAT(one_error({rank->wait()}, 1), HasSubstr("rank 1 did not come"));
  }
}

// Linux counts a sleep as a voluntary context switch, and a yield as an involuntary one.
TEST_F(Faults, RanksThatWaitLongOnOneCoreSleep) {
  program_ = Words{"taskset", "-c", std::to_string(sched_getcpu())} + program_;
  const auto ranks = start_ranks({kForEver, kForEver, kForEver});
  ranks[0]->wait_for_output("Epoch 1");
  kill(ranks[2]->id(), SIGSTOP);
  const auto sleeps = [&] {
    const std::string status = read_proc(fmt::format("{}/status", ranks[1]->id()));
    return std::stoi(word_after(status, "\nvoluntary_ctxt_switches:"));
  };
  const int enough = sleeps() + 100;
  for (const Stopwatch waited; sleeps() < enough && waited.seconds() < 30;)
    std::this_thread::sleep_for(Seconds(0.02));
  EXPECT_GE(sleeps(), enough);
}

TEST_F(Faults, AFrozenRankIsNamedUnderMpiexecToo) {
  const Words second_freezes{"sh", "-c", R"(echo $$ > pid${PMI_RANK:-$PMIX_RANK}; exec "$0" "$@")"};
  Process job(mpiexec(2) + second_freezes + program_ + kForEver + Words{"--timeout", "4"},
              folder_.path());
  job.wait_for_output("Epoch 1");
  kill(std::stoi(read_file(folder_ / "pid1")), SIGSTOP);
  const Outcome outcome = job.wait();
  EXPECT_NE(outcome.status, 0);
  EXPECT_THAT(outcome.err, names_lost(1));
}

TEST_F(Faults, AJobThatIsSuspendedAsAWholeGoesOn) {
  const Words flags = kForEver + Words{"--timeout", "3"};
  const auto ranks = start_ranks({flags, flags});
  ranks[0]->wait_for_output("Epoch 1");
  for (const auto& rank : ranks) kill(rank->id(), SIGSTOP);
  std::this_thread::sleep_for(Seconds(4));
  const size_t epochs = metrics("runs/" + names_in(folder_ / "runs")[0]).size();
  for (const auto& rank : ranks) kill(rank->id(), SIGCONT);
  ranks[0]->wait_for_output(fmt::format("Epoch {},", epochs + 50));
  std::this_thread::sleep_for(Seconds(0.5));
  EXPECT_TRUE(is_running(ranks[0]->id()) && is_running(ranks[1]->id()));
}

TEST_F(Faults, ARankThatDownloadsIsNotTakenForDead) {
  const WebServer mirror([](const std::string& /*target*/) {
    std::this_thread::sleep_for(Seconds(4));
    return http_response(403, "");
  });
  const Words flags{"--data_dir", "new", "--mirror", mirror.url(), "--timeout", "3"};
  EXPECT_THAT(one_error(run_ranks({flags, flags}), 2), HasSubstr("403"));
}

TEST_F(LaunchCommand, JoinsTwoNodesAndPassesTheStatusUp) {
  const Words launch{"launch",
                     "--nproc-per-node",
                     "2",
                     "--nnodes",
                     "2",
                     "--master-addr",
                     "localhost",
                     "--master-port",
                     std::to_string(free_port())};
  Process second(program_ + launch + Words{"--node-rank", "1"}, folder_.path());
  const Outcome first = run(launch + Words{"--node-rank", "0"});
  expect_world_of(4, first);
  EXPECT_THAT(first.err, HasSubstr("launcher: launch"));
  EXPECT_EQ(second.wait().status, 0);
  EXPECT_THAT(one_error({run({"launch", "--nproc-per-node", "3", "--", "--init", "none"})}, 2),
              HasSubstr("on rank 0: cannot read none"));
}

TEST_F(LaunchCommand, LeavesNoChildBehind) {
  const struct {
    bool to_launch;
    int signal;
    int status;
  } cases[]{{true, SIGHUP, 128 + SIGHUP},
            {true, SIGKILL, 128 + SIGKILL},
            {false, SIGKILL, 128 + SIGKILL}};
  for (const auto& [to_launch, signal, status] : cases) {
    Process launch(program_ + Words{"launch", "--nproc-per-node", "3", "--"} + kForEver,
                   folder_.path());
    launch.wait_for_output("Epoch 1");
    const std::vector<pid_t> ranks = children_of(launch.id());
    ASSERT_EQ(ranks.size(), 3);
    if (!to_launch) kill(ranks[2], SIGSTOP);  // so that it cannot end by itself
    kill(to_launch ? launch.id() : ranks[1], signal);
    EXPECT_EQ(launch.wait().status, status);
    for (const Stopwatch waited; std::ranges::any_of(ranks, is_running) && waited.seconds() < 60;) {
      std::this_thread::yield();
    }
    EXPECT_FALSE(std::ranges::any_of(ranks, is_running));
  }
}

TEST_F(LaunchCommand, AHangUpEndsARankUnlessItIsUnderNohup) {
  Process plain(program_ + kForEver, folder_.path());
  Process under_nohup(Words{"nohup"} + program_ + Words{"launch", "--"} + kForEver, folder_.path());
  for (Process* job : {&plain, &under_nohup}) {
    job->wait_for_output("Epoch 1");
    kill(-job->id(), SIGHUP);
  }
  EXPECT_EQ(plain.wait().status, 128 + SIGHUP);
  kill(children_of(under_nohup.id()).at(0), SIGKILL);
  EXPECT_EQ(under_nohup.wait().status, 128 + SIGKILL);
}

TEST_F(LaunchCommand, RanksFitIntoASmallDevShm) {
  if (geteuid() != 0) GTEST_SKIP() << "a mount needs root";
  const Words small{"unshare", "--mount", "sh", "-c",
                    R"(mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$0" "$@")"};
  expect_world_of(4, run(words("launch --nproc-per-node 4 -- --max-steps 2"), small));
}

// The kernels take their scratch at the first step, so the caps that matter lie just below the
// least that will do.
TEST_F(Faults, ConvolutionsAtAMemoryCapEndInAnError) {
  write_dataset(folder_ / "large", {toy_dataset(64, 28, 28, 5, 1), toy_dataset(5, 28, 28, 5, 2)});
  const auto under = [&](int megabytes) {
    const Outcome outcome =
        run(words("--data_dir large --model cnn --epochs 1 --threads 2 --device cpu"),
            {"prlimit", fmt::format("--as={}000000", megabytes)});
    const bool has_loaded = occurrences(outcome.err, "launcher: ") > 0;
    EXPECT_FALSE(has_loaded && outcome.status == 128 + SIGSEGV) << megabytes << " MB\n" << outcome;
    return outcome.status == 0;
  };
  int enough = 100;
  while (enough < 4000 && !under(enough)) enough += 20;
  ASSERT_LT(enough, 4000);
  for (int megabytes = enough - 30; megabytes < enough; megabytes += 3) under(megabytes);
}

TEST_F(LaunchCommand, SixtyFourRanksStartAndFinish) {
  expect_world_of(64, run({"launch", "--nproc-per-node", "64", "--", "--max-steps", "2"}));
}

}  // namespace
}  // namespace ddp
