// The one place where settings change. A job starts as the request: the defaults, then --config,
// then the command line. The steps of resolve() fill in what the user has not given, each
// overriding the ones before it, and refuse what does not fit together.
#include "app/data/decode.h"
#include "app/data/hub.h"
#include "app/data/synthetic.h"
#include "app/job/engine_config.h"
#include "app/job/inputs.h"
#include "app/job/model_file.h"
#include "app/job/pretrained.h"
#include "app/job/steps.h"
#include "app/model_files/bert_files.h"
#include "app/tasks/distillation.h"
#include "app/tasks/masked_language.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// Empty if the job opens no model.
std::string name_of_first_weights(const Job& job) {
  if (job.trains()) return job.resumes() ? "" : job.init;
  if (job.command == Command::tokenize) return "";
  if (job.command != Command::download) return job.checkpoint;
  const std::string name = job.init.empty() ? job.checkpoint : job.init;
  return is_on_hub(name) || is_a_folder(name) ? name : "";
}

void take_normalisation_of_dataset(Job& job) {
  if (job.description.dataset == kSynthetic) return;
  const CatalogueEntry entry = catalogue().at(job.description.dataset);
  if (!job.is_given(Flag::mean)) job.description.mean = entry.mean;
  if (!job.is_given(Flag::std)) job.description.std = entry.std;
}

void take_checkpoint(World& world, Job& job) {
  job.start = std::make_unique<RunStart>(world, job);
  world.together([&] {
    if (job.resumes()) return inherit_settings(job, job.start->saved_record());
    check_recipe(job.recipe);
  });
}

void refuse_flags_that_clash(const Job& job) {
  if (job.no_sync && (step_config(job).scatters() || job.verify_every != 0)) {
    throw bad_input(
        "--no-sync lets the replicas drift apart, and --reproducible, --verify-every, "
        "--shard-optimizer and --grad-dtype are for replicas that stay equal. Leave --no-sync "
        "out.");
  }
  if (job.shard_optimizer && job.verify_every != 0) {
    throw bad_input(
        "--verify-every compares the ranks' copies of the state, and with --shard-optimizer there "
        "is only one, whose faults reach all ranks alike. Leave one of them out.");
  }
}

// With a model, the data is looked for only if it is named, and only --stream decodes all of it.
void download_inputs(World& world, Job& job) {
  if (is_on_hub(job.recipe.teacher_model_file)) {
    Settings of_teacher;
    open_model(world, of_teacher, job.recipe.teacher_model_file);
  }
  if (const std::string& name = job.weights_name; !name.empty()) {
    world.on_root([&] {
      note("model: {} is in {}", name, find_model(name, job).weights.parent_path().string());
    });
    if (!job.is_given(Flag::dataset) && !job.is_given(Flag::data_dir)) return;
    job.stream = true;
  }
  if (job.is_of_text()) return;
  world.on_root([&] { refuse_needless_download(job); });
  job.images = load_data(world, job);
  world.together_patiently([&] {
    if (world.is_root() && job.is_given(Flag::stream)) check_files(job.images);
  });
}

// All are named at once, but only those that would have changed something. The rest get a warning.
void refuse_flags_of_other_data(const Job& job) {
  if (!job.is_of_text()) {
    if (job.vocab_file.empty() || job.is_given(Flag::model)) return;
    throw bad_input("--vocab-file is for a model of text. Add --model bert or megatron-bert.");
  }
  std::vector<Flag> refused;
  for (const Setting& setting : all_flags()) {
    if (setting.is(kNotForText) && job.is_given(setting.key) && !setting.is_default(job))
      refused.push_back(setting.key);
  }
  if (refused.empty()) return;
  throw bad_input("--model {} reads text, and does not take {}. Leave that out.",
                  job.description.model, names_of(refused));
}

void take_global_batch(World& world, Job& job) {
  // On text, a batch may run on into the next pass.
  const int64_t most = job.is_of_text() ? INT_MAX : job.samples;
  int& batch = job.recipe.global_batch_size;
  if (batch == 0)
    batch = static_cast<int>(std::min(int64_t{job.recipe.batch_size} * world.size(), most));
  world.together([&] {
    if (!job.recipe.drop_last || batch <= most) return;
    throw bad_input(
        "--drop-last would drop all {0} training images. Give a --global-batch-size from 1 to {0}.",
        most);
  });
}

void record_run(Job& job) {
  job.record = job.start->record(job);
  job.record.data = job.fingerprint;
  job.record.listing = job.is_of_text() ? "" : std::to_string(job.images.listing);
  if (job.teacher) job.record.teacher_sizes = job.teacher->own_sizes();
}

void choose_task(Job& job) {
  const Recipe recipe = job.command == Command::predict ? Recipe() : job.recipe;
  if (job.is_of_text()) {
    const bool scores_order =
        job.command != Command::eval || can_tell_order(job.first_weights->weights);
    job.task =
        std::make_unique<MaskedLanguage>(job.description, recipe, job.tokenizer->pad, scores_order);
  } else if (job.teacher) {
    job.task = std::make_unique<Distillation>(Classification(job.description, recipe),
                                              job.teacher->description());
  } else {
    job.task = std::make_unique<Classification>(job.description, recipe);
  }
}

}  // namespace

void resolve(World& world, Job& job) try {
  // A step that takes the world makes its own calls to it. Any other is each rank's own work.
  const auto on_each_rank = [&](const auto& step) { world.together([&] { step(job); }); };
  const auto take_defaults_of_model = [&] {
    world.together([&] { take_defaults(job, architecture_of(job.description).defaults); });
  };
  // A run does this later, when it knows its device.
  const auto warn = [&] { world.on_root([&] { warn_of_idle_flags(job); }); };
  const bool trains = job.trains();
  const bool evaluates = job.command == Command::eval;
  const bool predicts = job.command == Command::predict;

  // Which model it is.
  on_each_rank(take_model_folder);
  on_each_rank(take_normalisation_of_dataset);
  if (trains) take_checkpoint(world, job);
  if (trains) on_each_rank(refuse_flags_that_clash);
  job.weights_name = name_of_first_weights(job);
  if (!job.weights_name.empty()) *job.first_weights = open_model(world, job, job.weights_name);
  if (!trains && !evaluates) warn();
  if (job.command == Command::download) return download_inputs(world, job);
  if (job.command == Command::tokenize) return open_tokenizer(world, job);
  if (trains) on_each_rank(refuse_flags_of_other_data);
  if (predicts && !job.is_given(Flag::device)) job.device = "cpu";

  // Its input, and then the data.
  if (job.is_of_text()) {
    if (!predicts && !job.resumes()) {
      take_defaults_of_model();
      take_split_of_model(world, job);
    }
    if (trains) world.together([&] { check_recipe(job.recipe); });
    open_tokenizer(world, job);
    on_each_rank(take_sizes_of_tables);
    on_each_rank(complete_text_model);
    if (trains) open_corpus_to_train_on(world, job);
    if (evaluates) open_corpus_to_test_on(world, job);
    if (evaluates) warn();
    if (predicts) on_each_rank(find_blanks);
  } else if (trains) {
    open_teacher(world, job);
    if (!job.resumes()) {
      take_defaults_of_model();
      on_each_rank(take_deits_pipeline);
      if (job.teacher && !job.first_weights->description) job.teacher->lend_input(job);
    }
    on_each_rank(take_defaults_of_random_crops);
    const bool is_small = job.description.model == "linear" || job.description.model == "mlp";
    [[maybe_unused]] const std::future<void> gpu_start =
        start_gpu_early(world, job.device, is_small && !job.stream);
    open_images(world, job);
    fit_run_to_images(world, job);
  } else if (evaluates) {
    open_images(world, job);
    warn();
    fit_test_set_to_model(world, job);
  } else {
    take_input_from_weights(world, job);
    check_input_to_classify(world, job);
  }

  // What follows from both.
  if (trains) take_global_batch(world, job);
  if (trains) on_each_rank(record_run);
  if (!predicts) {
    require_same_on_all_ranks(world,
                              job.fingerprint + "\n" + settings_text(job.description, job.recipe));
  }
  on_each_rank(choose_task);
} catch (const std::exception&) {
  rethrow_with_advice_on_memory(job);
}

}  // namespace ddp
