#include "support/program.h"

#include <sstream>

#include "engine/launch/host.h"
#include "engine/launch/mpi_library.h"
#include "engine/launch/socket.h"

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

}  // namespace ddp
