// Measuring the replicas, and what they are given. All ranks make these calls together.
#pragma once

#include "engine/train/replica.h"
#include "engine/train/task.h"

namespace ddp {

// Gets each of this rank's samples, by its position, with the model's output.
using OutputVisitor = std::function<void(int, std::span<const float>)>;

struct EvaluationPlan {
  int64_t burst = INT_MAX;  // micro-batches, after which all ranks call `pause`
  std::function<void()> pause = [] {};
  OutputVisitor observe{};
};

// Scores a set of samples, of which each rank takes its part. It records its work, so it pays to
// keep it for the next time.
class Evaluator {
 public:
  Evaluator(const Replica& replica, const Task& task, Loader& data);

  Evaluation evaluate(const EvaluationPlan& plan = {});

 private:
  // A micro-batch's output that the host has yet to see.
  struct Output {
    int first, stride, size;  // of its samples
    Tensor values;
    size_t offset;  // in `outputs_`
  };

  void score(MicroBatch batch, int position, int samples_of_all_ranks);
  void score_classes(Evaluation& result) const;
  void keep_output(const MicroBatch& batch, const OutputVisitor& observe);
  void hand_out_outputs(const OutputVisitor& observe);

  Replica replica_;
  Backend& backend_ = replica_.backend;
  Model& model_ = replica_.model;
  const Task& task_;
  Loader& data_;
  std::shared_ptr<StepState> state_;
  std::shared_ptr<Sums> scores_, totals_;
  std::shared_ptr<int32_t> marks_;  // see MarkAnswers. Null if the task has no classes
  // By a micro-batch's first sample, its size and its packed rows.
  std::map<std::array<int, 3>, std::function<void(int64_t)>> recordings_;
  std::shared_ptr<float> outputs_;
  size_t room_ = 0;  // in floats, of those
  std::vector<Output> kept_;
};

inline Evaluation evaluate(const Replica& replica, const Task& task, Loader& data,
                           const EvaluationPlan& plan = {}) {
  return Evaluator(replica, task, data).evaluate(plan);
}

// The largest difference between a weight of any rank and rank 0's.
double drift(const Replica& replica);

// The global batch at the state's position as the model is about to get it, in PyTorch's shapes.
StateDict dump_batch(const Replica& replica, const Task& task, const Samples& samples,
                     StepState* state, int global_batch_size);

}  // namespace ddp
