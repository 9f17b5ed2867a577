#include "cli/commands.h"

#include "cli/inputs.h"
#include "cpu/fast_backend.h"
#include "cpu/plain_backend.h"
#include "data/sampler.h"
#include "dist/cores.h"
#include "util/log.h"

namespace ddp {
namespace {

// A rank's backend, and the model in its memory.
struct Device {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Model> model;
};

// Makes room for rank 0's share of a slice, and prints every rank's host, device and threads.
Device set_up_device(World& world, const Options& options, const ModelSpec& spec, int slice) {
  const int rows = std::min(options.recipe.batch_size, share_of(slice, 0, world.size()));
  int threads = std::min(usable_cores(world), useful_threads(spec.multiply_adds() * rows));
  if (options.threads != 0) threads = options.threads;
  if (options.train.reference) threads = 1;

  Device device;
  world.together([&] {
    device.backend =
        options.train.reference ? std::make_unique<PlainBackend>() : make_fast_backend(threads);
    device.model = std::make_unique<Model>(*device.backend, spec, rows);
  });
  for (const std::string& line : world.gather(fmt::format(
           "rank {} of {}: host {}, device {} ({}), {}", world.rank(), world.size(), host_name(),
           device.backend->device(), device.backend->details(), count_of(threads, "thread")))) {
    if (world.is_root()) note("{}", line);
  }
  return device;
}

void describe_run(const World& world, const Options& options, const RunRecord& record,
                  const Model& model, const Communicator& communicator, int samples) {
  const Recipe& recipe = record.recipe;
  note("model: {} with {} parameters; {}, lr {}", record.description.model,
       model.layout().parameter_count(), recipe.optimizer, recipe.lr);
  note("global batch {}, {} an epoch{}", recipe.global_batch_size,
       count_of((samples - 1) / recipe.global_batch_size + 1, "step"),
       world.size() > 1 ? "; gradients are summed through " + communicator.name() : "");
  if (world.size() > 1 && options.recipe.global_batch_size == 0) {
    note("--global-batch-size {} would give the result of one rank", recipe.batch_size);
  }
  if (options.given.contains("--num-workers")) {
    note("--num-workers is not needed: the data is in memory");
  }
  if (options.given.contains("--hidden") && record.description.model == "linear") {
    note("warning: --hidden has no effect without --model mlp");
  }
}

void train(World& world, const Options& options) {
  const Splits data = load_data(world, options);
  RunRecord record{options.description, options.recipe, fingerprint(data), {}};
  Recipe& recipe = record.recipe;
  if (recipe.global_batch_size == 0) {
    recipe.global_batch_size = static_cast<int>(
        std::min<int64_t>(int64_t{recipe.batch_size} * world.size(), data.train.count));
  }
  ModelSpec spec;
  world.together([&] { spec = fit_to_data(record.description, data); });
  require_same_on_all_ranks(world, record.data + "\n" + settings_text(record.description, recipe));

  const Device device =
      set_up_device(world, options, spec, std::min(recipe.global_batch_size, data.train.count));
  Model& model = *device.model;
  if (options.init.empty()) {
    model.load_state_dict(model.layout().random_tensors(recipe.seed));
  } else {
    const SavedModel saved = load_model_file(world, options.init);
    world.together([&] { load_weights(model, saved, options.init); });
  }
  const auto communicator =
      options.train.reference ? make_mpi_communicator(world) : make_fast_communicator(world);

  std::optional<RunFolder> folder;
  world.together([&] {
    if (!world.is_root()) return;
    describe_run(world, options, record, model, *communicator, data.train.count);
    folder.emplace(options.output_dir, options.overwrite);
    note("output: {}", folder->path().string());
  });
  Trainer({world, *device.backend, model}, *communicator, data, record, options.train,
          folder ? &*folder : nullptr)
      .run();
}

// The file's own description, but for what the user has typed.
ModelDescription merge(ModelDescription saved, const Options& options) {
  const ModelDescription& typed = options.description;
  if (options.given.contains("--dataset")) saved.dataset = typed.dataset;
  if (options.given.contains("--mean")) saved.mean = typed.mean;
  if (options.given.contains("--std")) saved.deviation = typed.deviation;
  return saved;
}

void eval(World& world, Options options) {
  const SavedModel saved = load_model_file(world, options.checkpoint);
  if (saved.description) options.description = merge(*saved.description, options);
  const Splits data = load_data(world, options);
  require_same_on_all_ranks(world, fingerprint(data));
  ModelSpec spec;
  world.together([&] { spec = fit_to_data(options.description, data); });

  const Device device = set_up_device(world, options, spec, data.test.count);
  world.together([&] { load_weights(*device.model, saved, options.checkpoint); });
  const PlacedData test(*device.backend, data.test, options.description);
  const Evaluation result = Replica{world, *device.backend, *device.model}.evaluate(test.samples());
  if (world.is_root()) {
    print_line(stdout,
               fmt::format("Test loss: {:.4f}, Test accuracy: {:.4f} ({:.0f} of {})", result.loss,
                           result.accuracy, result.accuracy * data.test.count, data.test.count));
  }
}

}  // namespace

void run_command(World& world, const Options& options) {
  if (options.command == Command::train) train(world, options);
  if (options.command == Command::eval) eval(world, options);
  if (options.command == Command::download) load_data(world, options);
}

}  // namespace ddp
