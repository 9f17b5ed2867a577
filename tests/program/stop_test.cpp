// Signals and time limits.
#include <csignal>
#include <fstream>
#include <regex>
#include <thread>

#include "engine/launch/socket.h"
#include "engine/launch/stop.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::Not;

const Words kEndless = words("--opt adam --batch_size 1 --epochs 999999 --output-dir run");

class Stop : public PlainSrunTest {
 protected:
  // The step that the one message names.
  static int expect_stopped(const std::vector<Outcome>& ranks, const std::string& reason) {
    std::string all;
    for (const Outcome& rank : ranks) {
      EXPECT_EQ(rank.status, 75) << rank;
      all += rank.err;
    }
    EXPECT_THAT(all, Not(HasSubstr("error")));
    EXPECT_EQ(occurrences(all, "stopped by " + reason), 1) << all;
    std::smatch step;
    return std::regex_search(all, step, std::regex(R"(saved run/checkpoint-(\d+))"))
               ? std::stoi(step[1])
               : 0;
  }

  // As soon as the program has loaded, and before it can have done anything.
  static void signal_at_start(const Process& process, int signal) {
    const auto is_blocked = [&] {
      std::ifstream status(fmt::format("/proc/{}/status", process.id()));
      std::string word;
      while (status >> word && word != "SigBlk:") continue;
      uint64_t mask = 0;
      return status >> std::hex >> mask && (mask >> (signal - 1) & 1) != 0;
    };
    for (const Stopwatch waited; !is_blocked() && waited.seconds() < 60;) std::this_thread::yield();
    kill(process.id(), signal);
  }

  static void expect_nothing_saved(const std::vector<Process*>& ranks) {
    std::string all;
    for (Process* rank : ranks) {
      const Outcome outcome = rank->wait();
      EXPECT_EQ(outcome.status, 75) << outcome;
      all += outcome.err;
    }
    EXPECT_THAT(all, testing::AllOf(HasSubstr("nothing to save"), Not(HasSubstr("error"))));
  }
};

TEST_F(Stop, EachSignalToAnyOneRankSavesAndEndsAll) {
  int target = 0;
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1, SIGUSR2}) {
    fs::remove_all(folder_ / "run");
    const auto ranks = start_ranks({kEndless, kEndless, kEndless});
    ranks[0]->wait_for_output("Epoch 0,");
    kill(ranks[target++ % 3]->id(), signal);
    const int step =
        expect_stopped({ranks[0]->wait(), ranks[1]->wait(), ranks[2]->wait()}, signal_name(signal));
    ASSERT_GT(step, 0);

    const Words flags = kEndless + Words{"--max-steps", std::to_string(step + 3)};
    train("run", flags + words("--resume auto"), mpiexec(3));
    train("unbroken", flags + Words{"--overwrite"}, mpiexec(3));
    expect_same_run("run", "unbroken");
  }
}

TEST_F(Stop, LaunchersPassItOnAndTheStatusBack) {
  for (const Words& start :
       {program_, mpiexec(2) + program_, program_ + words("launch --nproc-per-node 2 --")}) {
    Process job(start + kEndless + words("--resume auto"), folder_.path());
    job.wait_for_output("samples/s");
    kill(job.id(), SIGTERM);
    Outcome outcome = job.wait();
    // After a signal of its own, mpiexec reports no rank's status.
    if (start[0] == DDP_MPIEXEC) outcome.status = 75;
    expect_stopped({outcome}, "SIGTERM");
  }
}

TEST_F(Stop, InADownloadThereIsNothingToSave) {
  const Descriptor mute = listen_on(0);
  Words flags = words("--data_dir absent");
  for (int i = 0; i < 9; ++i) {
    flags = flags + Words{"--mirror", fmt::format("http://127.0.0.1:{}/{}/", port_of(mute), i)};
  }
  Process alone(program_ + flags, folder_.path());
  Process download(program_ + Words{"download"} + flags, folder_.path());
  const auto ranks = start_ranks({flags, flags});
  for (const Process* process : {&alone, &download, ranks[0].get()})
    process->wait_for_output("ownloading");
  for (const Process* process : {&alone, &download, ranks[1].get()}) kill(process->id(), SIGTERM);
  expect_nothing_saved({&alone});
  expect_nothing_saved({ranks[0].get(), ranks[1].get()});
  EXPECT_EQ(download.wait().status, 128 + SIGTERM);
  EXPECT_FALSE(fs::exists(folder_ / "runs"));
}

TEST_F(Stop, ARendezvousThatWaitsEndsForAllWhoHaveCome) {
  Process server(task_variables(0, 0, 3) + program_, folder_.path());
  server.wait_for_output("launcher");
  Process joiner(task_variables(0, 1, 3) + program_, folder_.path());
  signal_at_start(joiner, SIGUSR1);
  Process lone_server(task_variables(1, 0, 2) + program_, folder_.path());
  signal_at_start(lone_server, SIGTERM);
  Process lone_joiner(task_variables(2, 1, 2) + program_, folder_.path());
  signal_at_start(lone_joiner, SIGINT);
  expect_nothing_saved({&server, &joiner, &lone_server, &lone_joiner});
}

TEST_F(Stop, ASignalBeforeMpiStartsIsNotLost) {
  Process first(task_variables(0, 0, 2) + program_ + kEndless, folder_.path());
  first.wait_for_output("launcher");
  kill(first.id(), SIGSTOP);
  Process second(task_variables(0, 1, 2) + program_ + kEndless, folder_.path());
  signal_at_start(second, SIGUSR1);
  kill(first.id(), SIGCONT);
  expect_nothing_saved({&first, &second});
}

TEST_F(Stop, BeforeAnExtensionsFirstStepKeepsItsEpochsAndItsEnd) {
  train("unbroken", words("--epochs 4"));
  train("short", words("--epochs 2"));
  fs::copy(folder_ / "short", folder_ / "copy");
  for (const auto& [from, output] :
       {std::pair("short/checkpoint-4.safetensors", "new"), std::pair("auto", "copy")}) {
    const Words signalled{"env", "--block-signal=TERM", "bash", "-c", R"(kill $$; exec "$0" "$@")"};
    const Outcome outcome =
        run({"--epochs", "4", "--resume", from, "--output-dir", output}, signalled);
    EXPECT_THAT(outcome, testing::FieldsAre(75, "", HasSubstr("; saved"), testing::_));
    train(output, words("--resume auto"));
    expect_same_run(output, "unbroken");
  }
}

TEST_F(Stop, ALostPeerOutranksIt) {
  const auto ranks = start_ranks({kEndless, kEndless});
  ranks[0]->wait_for_output("Epoch 0,");
  kill(ranks[1]->id(), SIGKILL);
  kill(ranks[0]->id(), SIGTERM);
  EXPECT_THAT(one_error({ranks[0]->wait()}, 1), HasSubstr("lost rank 1"));
}

TEST_F(Stop, NearTheTimeLimitOfAnyRank) {
  EXPECT_GT(expect_stopped(run_ranks({kEndless, kEndless + words("--time-limit 1")}), "the time"),
            0);
  const auto ending_in = [](int seconds) {
    return Words{fmt::format("SLURM_JOB_END_TIME={}", std::time(nullptr) + seconds)};
  };
  const Words again = kEndless + Words{"--overwrite"};
  EXPECT_GT(expect_stopped({run(again + words("--time-limit 9999"), ending_in(5))}, "the time"), 0);
  for (const int seconds : {-5, 120}) {
    EXPECT_EQ(run(again + words("--epochs 3"), ending_in(seconds)).status, 0);
  }
}

}  // namespace
}  // namespace ddp
