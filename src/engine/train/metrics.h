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

// Means over the samples.
struct Evaluation {
  double loss = 0;
  double accuracy = 0;
  std::optional<double> top5{};  // with more than five classes
  LossTerms terms{};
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

  // What picks the best model. Without a test, the latest is the best.
  double accuracy() const {
    if (std::isnan(test_accuracy)) return static_cast<double>(step);
    return validation ? validation->accuracy : test_accuracy;
  }
};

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
