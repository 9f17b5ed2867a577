#include "app/job/loaders.h"

#include "engine/dist/cores.h"

namespace ddp {
namespace {

StreamPlan for_training(StreamPlan plan, const Recipe& recipe) {
  plan.global_batch_size = recipe.global_batch_size;
  plan.with_partners = recipe.mixes();
  plan.augmentation = {.seed = recipe.seed, .color_jitter = recipe.color_jitter};
  if (recipe.crops_and_resizes()) {
    plan.augmentation.crop = {{recipe.scale[0], recipe.scale[1]},
                              {recipe.ratio[0], recipe.ratio[1]}};
  }
  return plan;
}

std::unique_ptr<Loader> loader_of(Backend& backend, const Dataset& data,
                                  const ModelDescription& description, const StreamPlan& plan) {
  if (!data.is_streamed) return std::make_unique<ImageLoader>(backend, data, description);
  return std::make_unique<StreamLoader>(backend, data, description, file_order(data.count), plan);
}

}  // namespace

// A second worker on one core decodes while the first waits for a file. Many
// more would only take the core from the step.
StreamPlan stream_plan(const Replica& replica, const Options& options) {
  World& world = replica.world;
  const int cores = usable_cores(world);
  const int most = 4 * cores;
  return {.rank = world.rank(),
          .ranks = world.size(),
          .global_batch_size = static_cast<int>(
              std::min<int64_t>(int64_t{replica.model.micro_batch_size()} * world.size(), INT_MAX)),
          .workers = options.num_workers < 0 ? std::clamp(cores, 2, 16)
                                             : std::clamp(options.num_workers, 1, most),
          .most_workers = most,
          .timeout = options.timeout,
          .dealt = replica.dealt()};
}

Partition split_for_validation(const Splits& data, const Recipe& recipe) {
  const int count = data.train.count;
  if (recipe.val_split == 0) return {file_order(count), {}};
  const auto wanted = static_cast<int>(std::lround(recipe.val_split * count));
  if (wanted == 0 || wanted == count) {
    throw bad_input(
        "--val-split {} holds out {} of the {} training images. Leave some in each part.",
        recipe.val_split, wanted, count);
  }
  if (data.validation_samples.empty()) return hold_out_by_position(wanted, count, recipe.seed);
  Partition parts{.train = {}, .held_out = data.validation_samples};
  std::ranges::set_difference(file_order(count), parts.held_out, std::back_inserter(parts.train));
  return parts;
}

Loaders make_loaders(const Replica& replica, const Splits& data, Partition parts,
                     const RunRecord& record, const Options& options) {
  Backend& backend = replica.backend;
  const ModelDescription& description = record.description;
  const Recipe& recipe = record.recipe;
  const StreamPlan plan = stream_plan(replica, options);
  Loaders loaders;
  replica.world.together([&] {
    loaders.test = loader_of(backend, data.test, description, plan);
    const bool holds_out = !parts.held_out.empty();
    if (!holds_out && data.validation.count != 0)
      loaders.validation = loader_of(backend, data.validation, description, plan);

    if (data.train.is_streamed || recipe.color_jitter != 0) {
      Dataset train = data.train;
      if (recipe.crops_and_resizes() && !recipe.train_interpolation.empty())
        train.preprocessing.is_bicubic = recipe.train_interpolation == "bicubic";
      loaders.train = std::make_unique<StreamLoader>(
          backend, train, description, std::move(parts.train), for_training(plan, recipe));
      if (!holds_out) return;
      loaders.validation = std::make_unique<StreamLoader>(backend, data.train, description,
                                                          std::move(parts.held_out), plan);
    } else {
      const ImageLoader whole(backend, data.train, description);
      loaders.train = whole.part(std::move(parts.train));
      if (holds_out) loaders.validation = whole.part(std::move(parts.held_out));
    }
  });
  return loaders;
}

std::unique_ptr<Loader> make_test_loader(const Replica& replica, const Dataset& data,
                                         const Options& options) {
  const StreamPlan plan = stream_plan(replica, options);
  std::unique_ptr<Loader> loader;
  replica.world.together(
      [&] { loader = loader_of(replica.backend, data, options.description, plan); });
  return loader;
}

}  // namespace ddp
