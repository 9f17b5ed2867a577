#include "engine/train/memory_need.h"

#include <algorithm>

#include "engine/core/log.h"
#include "engine/core/memory.h"
#include "engine/launch/host.h"
#include "engine/nn/optimizer.h"
#include "engine/train/counting_backend.h"
#include "engine/train/reduce_scatter.h"

namespace ddp {
namespace {

double bytes_of_replica(const World& world, Backend& real, const StepConfig& config,
                        const Forward& forward, int micro_batch) {
  CountingBackend backend(real);
  const Model model(backend, forward, micro_batch, config.ema_decay);
  if (config.trains)
    Optimizer(backend, model, config.update, optimizer_shards(config, world, model));
  // A reproducible step keeps the sums of its earlier rounds.
  const bool has_rounds =
      config.reproducible && config.global_batch_size > int64_t{micro_batch} * world.size();
  return backend.total_bytes +
         (has_rounds ? 4.0 * static_cast<double>(model.layout().size()) / world.size() : 0);
}

}  // namespace

void require_memory_for(World& world, Backend& backend, const StepConfig& config,
                        const Forward& forward, int micro_batch) {
  const auto ranks = std::ranges::count(world.gather(host_name()), host_name());
  world.together([&] {
    const MemoryUse use = memory_use();
    // Against the node's limit or the process's, whichever is the tighter.
    const auto need_and_limit = [&](int batch) {
      const double replica = bytes_of_replica(world, backend, config, forward, batch);
      const std::pair node(ranks * (use.own + replica) + use.shared, node_memory_limit());
      const std::pair process(use.addresses + replica, address_limit());
      return node.first / node.second > process.first / process.second ? node : process;
    };
    const auto [need, limit] = need_and_limit(micro_batch);
    if (need <= limit) return;

    // With a fifth left for the kernels' scratch, which is not counted.
    const auto fits = [&](int batch) {
      const auto [less, same] = need_and_limit(batch);
      return less <= 0.8 * same;
    };
    int batch = micro_batch / 2;
    while (batch > 0 && !fits(batch)) batch /= 2;
    const Error error =
        bad_input("this needs {:.0f} MB of memory with {} on {}, and the job's limit is {:.0f} MB.",
                  need / 1e6, count_of(ranks, "rank"), host_name(), limit / 1e6);
    if (batch > 0) throw error.with(advice::kBatchThatFits, batch);
    throw error.with(advice::kSmallerModel, config.size_settings);
  });
}

}  // namespace ddp
