#include "train/evaluation.h"

#include <array>

#include "train/broadcast.h"
#include "train/profiler_range.h"

namespace ddp {
namespace {

std::vector<float> softmax(const float* logits, int classes) {
  std::vector<float> powers(logits, logits + classes);
  const float largest = std::ranges::max(powers);
  double sum = 0;
  for (float& power : powers) sum += power = std::exp(power - largest);
  for (float& power : powers) power = static_cast<float>(power / sum);
  return powers;
}

}  // namespace

Evaluation evaluate(const Replica& replica, const Samples& data, const EvaluationPlan& plan) {
  Backend& backend = replica.backend;
  const ProfilerRange range(backend, "evaluation");
  // Batch norm's running statistics are the one thing in which replicas differ. Rank 0's count.
  broadcast(replica.world, backend, replica.model.buffers());
  const auto start = backend.make<StepState>();
  const auto total = backend.make<Score>();
  const int64_t burst =
      std::min<int64_t>(plan.burst * replica.model.max_rows(), data.count) * replica.world.size();
  Score own;
  for (Samples rest = data; rest.count > 0;) {
    if (rest.count < data.count) plan.pause();
    const auto slice = static_cast<int>(std::min<int64_t>(burst, rest.count));
    replica.for_each_batch(rest, slice, start.get(), [&](const Batch& batch, bool, bool) {
      const Matrix logits = replica.model.score(batch, total.get());
      if (!plan.observe || batch.rows == 0) return;
      std::vector<float> host(logits.size());
      backend.download(host.data(), logits.data, host.size() * sizeof(float));
      for (int r = 0; r < batch.rows; ++r) {
        plan.observe(data.count - rest.count + batch.first + r * batch.stride,
                     softmax(&host[r * logits.stride()], logits.cols));
      }
    });
    own = backend.read(total.get());
    rest.order += slice;
    rest.count -= slice;
  }
  // Ranks add up counts, not averages, since their shares differ.
  std::array<double, 2> sums{own.loss_sum, own.correct};
  replica.world.all_reduce(sums);
  return {sums[0] / data.count, sums[1] / data.count};
}

double drift(const Replica& replica) {
  const auto [world, backend, model] = replica;
  std::vector<float> own(model.layout().size());
  backend.download(own.data(), model.weights(), own.size() * sizeof(float));
  std::vector<float> roots = world.is_root() ? own : std::vector<float>(own.size());
  world.all_reduce(roots);
  float largest = 0;
  for (size_t i = 0; i < own.size(); ++i) largest = std::max(largest, std::abs(own[i] - roots[i]));
  return world.max(largest);
}

}  // namespace ddp
