#include "app/data/decode.h"
#include "app/data/hub.h"
#include "app/data/synthetic.h"
#include "app/job/defaults.h"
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
  std::error_code unreadable;
  return is_on_hub(name) || fs::is_directory(name, unreadable) ? name : "";
}

}  // namespace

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

void open_first_weights(World& world, Job& job) {
  job.weights_name = name_of_first_weights(job);
  if (!job.weights_name.empty()) *job.first_weights = open_model(world, job, job.weights_name);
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
  world.on_root([&] { refuse_needless_download(job, job.request); });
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

void take_defaults_of_model(Job& job) {
  take_defaults(job, architecture_of(job.description).defaults);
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

void require_same_job_on_all_ranks(World& world, const Job& job) {
  require_same_on_all_ranks(world,
                            job.fingerprint + "\n" + settings_text(job.description, job.recipe));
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

}  // namespace ddp
