#include "engine/train/evaluation.h"

#include "engine/train/broadcast.h"
#include "engine/train/loading.h"
#include "engine/train/profiler.h"

namespace ddp {

Evaluation evaluate(const Replica& replica, const Task& task, Loader& data,
                    const EvaluationPlan& plan) {
  World& world = replica.world;
  Backend& backend = replica.backend;
  Model& model = replica.model;
  const ProfilerRange range(backend, "evaluation");
  // Batch norm's running statistics are the one thing in which replicas differ. Rank 0's count.
  broadcast(world, backend, model.buffers());
  const auto start = backend.make<StepState>();
  const auto scores = backend.make<Sums>(model.scores());
  const int64_t own_burst =
      std::max<int64_t>(plan.burst * model.micro_batch_size(), model.evaluation_batch_size());
  const int64_t burst = std::min<int64_t>(own_burst, data.count()) * world.size();
  std::vector<Sums> sums(model.scores());
  const auto take_scores = [&] {
    std::vector<Sums> latest(sums.size());
    backend.download(latest.data(), scores.get(), latest.size() * sizeof(Sums));
    for (size_t i = 0; i < sums.size(); ++i) {
      // Multiples of one power of two add up without rounding, and so in any order.
      if (replica.is_reproducible) latest[i].first = std::round(latest[i].first * 0x1p24) / 0x1p24;
      sums[i] += latest[i];
      latest[i] = {};
    }
    backend.upload(scores.get(), latest.data(), latest.size() * sizeof(Sums));
  };
  const auto score = [&](MicroBatch batch) {
    batch.rows = replica.rows_for(data.tokens_in(batch, /*done=*/0));
    Tensor output = model.evaluate(batch);
    if (replica.is_reproducible) take_scores();
    if (!plan.observe || batch.size == 0) return;
    std::vector<float> host(output.size());
    backend.download(host.data(), output.data, host.size() * sizeof(float));
    output.data = host.data();
    for (int n = 0; n < batch.size; ++n) {
      plan.observe(batch.first + n * batch.stride, std::span(output.pixel(n, 0, 0), output.cols()));
    }
  };
  for (int done = 0; done < data.count();) {
    if (done > 0) plan.pause();
    const auto count =
        static_cast<int>(std::min<int64_t>({burst, data.capacity(), data.count() - done}));
    load_together(world, data, done, count, /*step=*/0, plan.pause);
    replica.for_each_micro_batch(
        {.samples = data.samples(), .state = start.get(), .first = done, .scores = scores.get()},
        count, score);
    take_scores();
    done += count;
  }
  // Ranks add up counts, not averages, since they have different numbers of samples.
  world.all_reduce(std::span(&sums[0].first, 2 * sums.size()));
  return task.metrics(sums, data.count());
}

double drift(const Replica& replica) {
  const auto [world, backend, model, is_reproducible] = replica;
  std::vector<float> own(model.layout().size());
  backend.download(own.data(), model.weights(), own.size() * sizeof(float));
  std::vector<float> roots = world.is_root() ? own : std::vector<float>(own.size());
  world.all_reduce(roots);
  float largest = 0;
  for (size_t i = 0; i < own.size(); ++i) largest = std::max(largest, std::abs(own[i] - roots[i]));
  return world.max(largest);
}

}  // namespace ddp
