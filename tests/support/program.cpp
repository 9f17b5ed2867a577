#include "support/program.h"

#include <csignal>
#include <sstream>
#include <thread>

#include "engine/core/random.h"
#include "engine/launch/host.h"
#include "engine/launch/mpi_library.h"
#include "engine/launch/socket.h"
#include "engine/train/run_folder.h"

namespace ddp {

ProgramTest::ProgramTest() {
  write_dataset(folder_ / "data", {toy_dataset(103, 4, 8, 5, 1), toy_dataset(41, 4, 8, 5, 2)});
}

Outcome ProgramTest::run(const Words& flags, const Words& launcher) const {
  return Process(launcher + program_ + flags, folder_.path()).wait();
}

Tensors ProgramTest::train(const std::string& output, const Words& flags,
                           const Words& launcher) const {
  const Outcome outcome = run(flags + Words{"--output-dir", output}, launcher);
  EXPECT_EQ(outcome.status, 0) << outcome;
  return read_tensors(folder_ / output / "model.safetensors");
}

int ProgramTest::train_stepwise(const std::string& output, const Words& flags,
                                const Words& launcher) const {
  for (int stops = 0;; ++stops) {
    const Outcome outcome =
        run(flags + words("--resume auto --time-limit 1e-6 --output-dir " + output), launcher);
    if (outcome.status == 75 && stops < 100) continue;
    EXPECT_EQ(outcome.status, 0) << outcome;
    return stops;
  }
}

std::vector<std::unique_ptr<Process>> ProgramTest::start_ranks(const std::vector<Words>& flags) {
  const int step = steps_started_++;
  const auto size = static_cast<int>(flags.size());
  std::vector<std::unique_ptr<Process>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::make_unique<Process>(
        task_variables(step, rank, size) + program_ + flags[rank], folder_.path());
  }
  return ranks;
}

std::vector<Outcome> ProgramTest::run_ranks(const std::vector<Words>& flags) {
  std::vector<Outcome> outcomes;
  for (const auto& rank : start_ranks(flags)) outcomes.push_back(rank->wait());
  return outcomes;
}

std::vector<nlohmann::json> ProgramTest::metrics(const std::string& output,
                                                 const char* file) const {
  std::istringstream lines(read_file(folder_ / output / file));
  std::vector<nlohmann::json> epochs;
  for (std::string line; std::getline(lines, line);) epochs.push_back(nlohmann::json::parse(line));
  return epochs;
}

void ProgramTest::expect_same_run(const std::string& output, const std::string& unbroken) const {
  for (const char* file : {"model.safetensors", "best.safetensors"}) {
    EXPECT_TRUE(read_file(folder_ / output / file) == read_file(folder_ / unbroken / file)) << file;
  }
  const auto untimed = [this](const std::string& run) {
    auto epochs = metrics(run);
    for (auto& epoch : epochs)
      epoch["train_seconds"] = epoch["data_wait_seconds"] = epoch["samples_per_second"] =
          epoch["tokens_per_second"] = 0;
    return epochs;
  };
  EXPECT_EQ(untimed(output), untimed(unbroken));
  if (fs::exists(folder_ / unbroken / "steps.jsonl")) {
    EXPECT_EQ(metrics(output, "steps.jsonl"), metrics(unbroken, "steps.jsonl"));
  }
}

void ProgramTest::expect_trace(const std::string& file, int ranks, int steps,
                               int all_reduces) const {
  const auto trace = nlohmann::json::parse(read_file(folder_ / file));
  for (int rank = 0; rank < ranks; ++rank) {
    std::map<std::string, std::vector<double>> ends;
    for (const auto& event : trace.at("traceEvents")) {
      if (event["ph"] != "X" || event["pid"] != rank + 1) continue;
      EXPECT_GE(event["dur"], 0);
      EXPECT_EQ(event["args"]["rank"], rank);
      EXPECT_EQ(event["args"]["host"], host_name());
      if (event["name"] == "backward") {
        EXPECT_THAT(event["args"]["layer"], testing::MatchesRegex("net\\.[0-9]"));
      }
      ends[event["name"]].push_back(event["ts"].get<double>() + event["dur"].get<double>());
    }
    ASSERT_EQ(ends["update"].size(), steps);
    ASSERT_EQ(ends["all-reduce"].size(), steps * all_reduces);
    for (int i = 0; i < steps * all_reduces; ++i) {
      EXPECT_GT(ends["all-reduce"][i], ends["forward, loss and last layer"].at(i / all_reduces));
      EXPECT_LT(ends["all-reduce"][i], ends["update"][i / all_reduces]);
    }
  }
}

void PlainSrunTest::SetUp() {
  if (mpi_library().starts_with("Open MPI")) GTEST_SKIP() << "a plain srun needs MPICH";
}

Words mpiexec(int ranks) {
  return ranks == 1 ? Words{} : Words{DDP_MPIEXEC, "-n", std::to_string(ranks)};
}

Words task_variables(int step, int rank, int ranks) {
  return {fmt::format("SLURM_JOB_ID={}", getpid()), fmt::format("SLURM_STEP_ID={}", step),
          fmt::format("SLURM_PROCID={}", rank), fmt::format("SLURM_STEP_NUM_TASKS={}", ranks)};
}

Words rank_variables(int port, int rank, int ranks, const std::string& host) {
  return {fmt::format("RANK={}", rank), fmt::format("WORLD_SIZE={}", ranks), "MASTER_ADDR=" + host,
          fmt::format("MASTER_PORT={}", port)};
}

int free_port() { return port_of(listen_on(0)); }

std::string one_error(const std::vector<Outcome>& ranks, int status) {
  std::string all;
  for (const Outcome& rank : ranks) {
    EXPECT_EQ(rank.status, status) << rank;
    all += "\n" + rank.err;
  }
  EXPECT_EQ(occurrences(all, "\nerror"), 1) << all;
  return all.substr(std::min(all.find("\nerror"), all.size()));
}

// Each epoch that is printed or logged must be among those of the newest checkpoint.
static void expect_no_claim_beyond_checkpoint(const fs::path& folder, const std::string& printed) {
  const std::vector<fs::path> checkpoints = checkpoints_in(folder);
  const int saved =
      checkpoints.empty()
          ? 0
          : occurrences(read_safetensors(open_file(checkpoints.front())).metadata["metrics"], "\n");
  EXPECT_EQ(occurrences(printed, fmt::format("Epoch {},", saved)), 0);
  if (fs::exists(folder / "metrics.jsonl")) {
    EXPECT_LE(occurrences(read_file(folder / "metrics.jsonl"), "\n"), saved);
  }
}

void ProgramTest::expect_to_survive_kills(const Words& more_flags) const {
  const char* wanted = std::getenv("KILLS");
  const int most = wanted != nullptr ? std::stoi(wanted) : 8;
  const Words flags = kBusyRecipe + more_flags +
                      words(
                          "--opt adamw --lr 0.01 --hidden 200,100 --epochs 8 "
                          "--checkpoint-every 1 --log-every 2 --resume auto");
  const Random random(0, Purpose::shuffle, 0);
  int kills = 0;
  int in_a_write = 0;
  for (uint64_t round = 0, draw = 0; kills < most; ++round) {
    const Words ranks = round % 2 == 0 ? Words{} : words("launch --nproc-per-node 2 --");
    for (const char* output : {"run", "unbroken"}) fs::remove_all(folder_ / output);
    const Stopwatch stopwatch;
    train("unbroken", ranks + flags);
    const double seconds = stopwatch.seconds();
    for (int tries = 0; tries < 4 && kills < most; ++tries) {
      Process process(program_ + ranks + flags + words("--output-dir run"), folder_.path());
      std::this_thread::sleep_for(Seconds(seconds / 2 * random.uniform(draw++)));
      kill(-process.id(), SIGKILL);
      const Outcome outcome = process.wait();
      ASSERT_THAT(outcome.status, testing::AnyOf(0, 128 + SIGKILL)) << outcome;
      ASSERT_THAT(outcome.err, testing::Not(testing::HasSubstr("warning")));
      kills += static_cast<int>(outcome.status != 0);
      if (!fs::exists(folder_ / "run")) continue;
      expect_no_claim_beyond_checkpoint(folder_ / "run", outcome.out);
      for (const std::string& name : names_in(folder_ / "run"))
        in_a_write += static_cast<int>(name.ends_with(".tmp"));
    }
    train("run", ranks + flags);
    expect_same_run("run", "unbroken");
    ASSERT_EQ(names_in(folder_ / "run"), names_in(folder_ / "unbroken"));
  }
  fmt::print("{} kills, after {} of which a file was half written\n", kills, in_a_write);
}

}  // namespace ddp
