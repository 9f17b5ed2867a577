#pragma once

#include <nlohmann/json.hpp>

#include "support/process.h"

namespace ddp {

// Tests that use the executable as its users do. They run in a scratch folder whose ./data holds a
// toy data set: 103 training and 41 test images of 4x8, in 5 classes.
class ProgramTest : public testing::Test {
 protected:
  ProgramTest();

  // `launcher` goes before the program's name.
  Outcome run(const Words& flags, const Words& launcher = {}) const;

  // The same for a run that must succeed. Returns its model's weights.
  Tensors train(const std::string& output, const Words& flags, const Words& launcher = {}) const;

  // The same with a time limit so short that each process stops after one step, or in the
  // evaluation that follows it, and is resumed. Returns the number of stops.
  int train_stepwise(const std::string& output, const Words& flags, const Words& launcher) const;

  // Starts the ranks as a plain srun would, so that each one's status and output can be seen.
  // `flags` has a list for each rank. A build with Open MPI cannot start so.
  std::vector<std::unique_ptr<Process>> start_ranks(const std::vector<Words>& flags);
  std::vector<Outcome> run_ranks(const std::vector<Words>& flags);

  std::vector<nlohmann::json> metrics(const std::string& output,
                                      const char* file = "metrics.jsonl") const;

  // Of a resumed run: its models bit for bit, and its logs but for the times.
  void expect_same_run(const std::string& output, const std::string& unbroken) const;

  // Kills runs at random moments, on one and two ranks. `make test-kills` raises the variable
  // KILLS.
  void expect_to_survive_kills(const Words& more_flags) const;

  // Each rank has so many steps, and in each so many all-reduces, which lie between its backward's
  // start and its update.
  void expect_trace(const std::string& file, int ranks, int steps, int all_reduces) const;

  Scratch folder_;
  Words program_{DDP_PROGRAM};

 private:
  int steps_started_ = 0;
};

// For the tests that call start_ranks().
class PlainSrunTest : public ProgramTest {
 protected:
  void SetUp() override;
};

// Shuffled, held out, dropped and accumulated.
inline const Words kBusyRecipe = words(
    "--model mlp --hidden 9,7 --epochs 3 --lr 0.1 --batch_size 5 --dropout 0.2 --val-split 0.2 "
    "--drop-last --clip-grad 0.5 --sched cosine --warmup-epochs 0.5 --seed 3");

Words mpiexec(int ranks);

// What srun sets for one task.
Words task_variables(int step, int rank, int ranks);

// PyTorch's variables for one rank. `port` tells jobs apart.
Words rank_variables(int port, int rank, int ranks, const std::string& host = "127.0.0.1");

int free_port();

// Every rank ended with `status`, and there is one error between them. Returns it.
std::string one_error(const std::vector<Outcome>& ranks, int status);

}  // namespace ddp
