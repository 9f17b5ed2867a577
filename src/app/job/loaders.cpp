#include "app/job/engine_config.h"

#include "app/tasks/stream_loader.h"
#include "app/tasks/text_loader.h"
#include "engine/core/log.h"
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
  if (!data.is_streamed)
    return std::make_unique<ImageLoader>(backend, images_of(data, description));
  return std::make_unique<StreamLoader>(backend, data, description, file_order(data.count), plan);
}

// As an evaluation needs it. A second worker on one core decodes while the first waits for a
// file. Many more would only take the core from the step.
StreamPlan stream_plan(const Replica& replica, const Settings& settings) {
  World& world = replica.world;
  const int cores = usable_cores(world);
  const int most = 4 * cores;
  return {.rank = world.rank(),
          .ranks = world.size(),
          .global_batch_size = static_cast<int>(
              std::min<int64_t>(int64_t{replica.model.micro_batch_size()} * world.size(), INT_MAX)),
          .workers = settings.num_workers < 0 ? std::clamp(cores, 2, 32)
                                              : std::clamp(settings.num_workers, 1, most),
          .most_workers = most,
          .timeout = settings.timeout,
          .chunk_size = replica.chunk_size()};
}

// With a `global_batch_size`, it is for training.
std::unique_ptr<Loader> text_loader(const Replica& replica, const Job& job,
                                    const std::function<TextSample(int64_t)>& sample, int count,
                                    int global_batch_size = 0,
                                    const std::shared_ptr<Dealer>& dealer = {}) {
  StreamPlan plan = stream_plan(replica, job);
  if (global_batch_size != 0) plan.global_batch_size = global_batch_size;
  std::unique_ptr<Loader> loader;
  replica.world.together([&] {
    loader = std::make_unique<TextLoader>(replica, sample, dealer, count,
                                          job.description.seq_length, job.tokenizer->pad, plan);
  });
  return loader;
}

auto samples_of(const Job& job, TextData::Part part) {
  return [&all = job.corpus->samples(part)](int64_t i) { return all[i]; };
}

// Null in a reproducible run, whose micro-batches must not depend on the ranks.
std::shared_ptr<Dealer> dealer_for(const Replica& replica, const Job& job) {
  if (replica.is_reproducible) return nullptr;
  const Deal deal{.global_batch_size = job.recipe.global_batch_size,
                  .rank = replica.world.rank(),
                  .ranks = replica.world.size(),
                  .micro_batch_size = replica.model.micro_batch_size()};
  return std::make_shared<Dealer>(
      deal, [&all = job.corpus->samples(TextData::train)](int64_t i) { return all.length_at(i); });
}

// The part repeats if it has fewer samples than are to be scored. Null if there are none.
std::unique_ptr<Loader> loader_to_score(const Replica& replica, const Job& job,
                                        TextData::Part part) {
  const int64_t count =
      job.trains() ? int64_t{job.eval_iters} * job.recipe.global_batch_size : job.samples;
  if (count == 0) return nullptr;
  if (job.corpus->count(part) > 0) {
    return text_loader(replica, job, samples_of(job, part),
                       static_cast<int>(std::min<int64_t>(count, 1 << 30)));
  }
  if (replica.world.is_root()) {
    note("the {} part has no samples, and is skipped: {}", TextData::kPartNames[part],
         job.corpus->why_empty(part));
  }
  return nullptr;
}

}  // namespace

Loaders make_loaders(const Replica& replica, const Job& job) {
  const Recipe& recipe = job.recipe;
  if (job.corpus) {
    return {text_loader(replica, job, samples_of(job, TextData::train), TextLoader::kEndless,
                        recipe.global_batch_size, dealer_for(replica, job)),
            loader_to_score(replica, job, TextData::validation)};
  }
  Backend& backend = replica.backend;
  const ModelDescription& description = job.description;
  const Splits& data = job.images;
  const Partition& parts = job.partition;
  if (replica.world.is_root() && !parts.held_out.empty()) {
    note("{} held out for validation", count_of(std::ssize(parts.held_out), "image"));
    if (data.validation.count != 0)
      note("warning: with --val-split, the data's own validation set is not used");
  }
  const StreamPlan plan = stream_plan(replica, job);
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
      loaders.train = std::make_unique<StreamLoader>(backend, train, description, parts.train,
                                                     for_training(plan, recipe));
      if (!holds_out) return;
      loaders.validation =
          std::make_unique<StreamLoader>(backend, data.train, description, parts.held_out, plan);
    } else {
      const ImageLoader whole(backend, images_of(data.train, description));
      loaders.train = whole.part(parts.train);
      if (holds_out) loaders.validation = whole.part(parts.held_out);
    }
  });
  return loaders;
}

std::unique_ptr<Loader> make_test_loader(const Replica& replica, const Job& job) {
  if (job.corpus)
    return loader_to_score(replica, job, job.trains() ? TextData::test : TextData::validation);
  if (job.is_of_text()) {
    const auto sample = [&job](int64_t i) { return job.blanks[i].sample; };
    return text_loader(replica, job, sample, static_cast<int>(job.samples));
  }
  const StreamPlan plan = stream_plan(replica, job);
  std::unique_ptr<Loader> loader;
  replica.world.together(
      [&] { loader = loader_of(replica.backend, job.images.test, job.description, plan); });
  return loader;
}

}  // namespace ddp
