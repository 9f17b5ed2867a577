// A run's measurements, and their lines in metrics.jsonl and steps.jsonl.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace ddp {

// The terms of a loss that is a sum, by their keys in those files. Each key ends in "_loss".
using LossTerms = std::map<std::string, double>;

struct ClassScore {
  int64_t count = 0;
  int64_t correct = 0;
};

// Means over the samples.
struct Evaluation {
  double loss = 0;
  double accuracy = 0;
  std::optional<double> top5{};  // with more than five classes
  LossTerms terms{};
  std::vector<ClassScore> classes{};
  std::optional<double> balanced_accuracy{};  // the mean recall of the classes that have samples
};

struct EpochMetrics {
  int64_t epoch;
  int64_t step;
  double train_loss;
  double test_loss;  // NaN, and null in a file, where there is nothing to test on
  double test_accuracy;
  double lr;
  int world_size;
  std::string device;
  double samples_per_second;
  double train_seconds;
  std::optional<Evaluation> validation{};
  std::optional<double> test_top5{};
  std::optional<double> data_wait_seconds{};  // part of train_seconds
  LossTerms terms{};
  std::optional<double> tokens_per_second{};  // without padding
  std::optional<double> test_balanced_accuracy{};
  bool is_best = false;            // so far
  bool is_of_old_release = false;  // until 0.4.0, whose lines lack that

  // The scores that pick the best model.
  double accuracy() const { return validation ? validation->accuracy : test_accuracy; }
  double loss() const { return validation ? validation->loss : test_loss; }
};

// Of at least one.
const EpochMetrics& best_of(std::span<const EpochMetrics> metrics);

// Whether the last beats all before it. A tie goes to the lower loss, and without a test the latest
// wins.
bool ends_with_new_best(std::span<const EpochMetrics> metrics);

struct StepMetrics {
  int64_t epoch;
  int64_t step;
  double train_loss;  // of this one step
  double lr;
  std::optional<Evaluation> test{};
  std::optional<Evaluation> validation{};
  LossTerms terms{};
};

// Where a rank's seconds went, over the steps that this start of the run took.
struct RankTimes {
  std::string host{};
  double compute = 0;
  double communication = 0;
  double waiting = 0;
};

std::string metrics_lines(std::span<const EpochMetrics> metrics);

// Throws the JSON library's exceptions.
std::vector<EpochMetrics> parse_metrics(const std::string& lines);

std::string step_line(const StepMetrics& metrics);

// The lines of steps.jsonl up to that step's, without one that is cut short.
std::string step_lines_until(const std::string& lines, int64_t step);

}  // namespace ddp
