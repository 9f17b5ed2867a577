// Measuring the replicas. All ranks make these calls together.
#pragma once

#include <climits>

#include "train/replica.h"

namespace ddp {

struct EvaluationPlan {
  int64_t burst = INT_MAX;  // batches, after which all ranks call `pause`
  std::function<void()> pause{};
  // Gets each of this rank's samples, by its position, with the probability of each class.
  std::function<void(int, const std::vector<float>&)> observe{};
};

// Each rank scores its share of the samples.
Evaluation evaluate(const Replica& replica, const Samples& data, const EvaluationPlan& plan = {});

// The largest difference between a weight of any rank and rank 0's.
double drift(const Replica& replica);

}  // namespace ddp
