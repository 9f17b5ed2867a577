#include "app/job/idle_flags.h"

#include "app/data/hub.h"
#include "app/data/synthetic.h"
#include "app/job/resume.h"
#include "app/models/models.h"
#include "app/settings/table.h"
#include "engine/core/log.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

// For each flag that would do nothing, the end of the sentence that says why. The first one holds.
class IdleFlags {
 public:
  void add_if(bool is_idle, const std::string& flags, const std::string& reason) {
    for (const std::string& flag : is_idle ? items_of(flags) : Texts())
      reasons_.emplace(flag, reason);
  }

  void warn_of(const std::set<std::string>& chosen) const {
    // A script may give these to every command, and nobody expects them to change a result.
    const std::set<std::string> of_the_machine{"--mirror", "--device", "--threads",
                                               "--num-workers"};
    for (const auto& [flag, reason] : reasons_) {
      if (!chosen.contains(flag)) continue;
      note("{}{} has no effect {}", of_the_machine.contains(flag) ? "" : "warning: ", flag, reason);
    }
  }

 private:
  std::map<std::string, std::string> reasons_;
};

// A flag is for training, unless its row says more. A model's flags are for all that load one.
bool is_read_by_command(const Setting& setting, const Options& options) {
  if (setting.group == std::string_view(kRanksGroup) || setting.flag() == "--config") return true;
  const bool is_of_model = setting.part == Setting::model;
  switch (options.command) {
    case Command::eval:
      return is_of_model || setting.is(kInEval);
    case Command::predict:
      return is_of_model || setting.is(kInPredict);
    case Command::download:
      return is_of_model || setting.is(kInDownload);
    case Command::tokenize:
      return setting.is(kInTokenize);
    default:
      return !setting.is(kNotInTraining) || (options.is_trial && setting.is(kInCheck));
  }
}

void add_those_of_other_commands_and_models(IdleFlags& idle, Options& options,
                                            const JobFacts& job) {
  const std::string& model = options.description.model;
  const std::string command = options.is_trial ? "check" : name_of(options.command);
  for (const Setting& setting : flags_of(options)) {
    const std::string flag = setting.flag();
    idle.add_if(!is_read_by_command(setting, options), flag, "in " + command);
    if (options.command == Command::tokenize) continue;
    const Texts takers = only_for(flag, model);
    const bool is_teachers = job.record != nullptr && job.record->teacher_sizes.contains(flag);
    idle.add_if(!takers.empty() && !is_teachers, flag,
                fmt::format("without --model {}", fmt::join(takers, " or ")));
    idle.add_if(
        reads_text(options.description) && (setting.is(kOfImages) || setting.is(kNotForText)), flag,
        fmt::format("with --model {}, which reads text", model));
  }
  idle.add_if(options.description.model_type.empty(), "--att-prob-quantizer-type",
              "without --model-type extra-res");
}

void add_those_of_other_data(IdleFlags& idle, const Options& options, const JobFacts& job) {
  const bool is_of_text = reads_text(options.description) || options.command == Command::tokenize;
  idle.add_if(!is_of_text, "--json-keys,--split-sentences,--data-impl", "on images");
  idle.add_if(job.has_tokenized_corpus, "--json-keys,--split-sentences",
              "on a corpus that is tokenized already");
  idle.add_if(!is_of_text && options.command == Command::eval,
              "--seed,--no-shuffle,--global-batch-size", "in eval of images");
  idle.add_if(options.command == Command::predict, "--class-order,--hold-out,--seq-length",
              "in predict");
  const bool gets_only_a_model = options.command == Command::download && is_on_hub(options.init) &&
                                 !options.given.contains("--dataset") &&
                                 !options.given.contains("--data-dir");
  idle.add_if(gets_only_a_model, "--mirror,--subset,--label-column,--stream",
              "without --dataset or --data_dir");
  if (job.images == nullptr) return;
  const Splits& data = *job.images;
  const bool has_model = options.command == Command::eval || !options.init.empty() ||
                         !options.recipe.teacher_model_file.empty();
  // A recipe always names a folder.
  idle.add_if(options.description.dataset == kSynthetic,
              options.config.empty() ? "--data-dir,--mirror" : "--mirror",
              "with --dataset synthetic");
  idle.add_if(options.command == Command::eval && options.description.image_size.empty() &&
                  options.description.crop_pct == 0,
              "--interpolation", "without --image-size or --crop-pct");
  idle.add_if(options.command == Command::eval && !data.test.is_streamed, "--num-workers",
              "on images in memory");
  idle.add_if(data.is_users_own, "--mirror", "on your own files");
  idle.add_if(data.format != Format::csv, "--label-column", "without a CSV file");
  idle.add_if(options.description.dataset == kSynthetic || data.format == Format::image_folder ||
                  data.format == Format::webdataset || data.format == Format::cifar,
              "--subset", "without IDX, CSV or NumPy files");
  idle.add_if(data.format != Format::image_folder && (data.class_names.empty() || !has_model),
              "--class-order", "without class folders");
  idle.add_if(!data.holds_out_test_set && options.recipe.val_split == 0, "--hold-out",
              "where the data has a test set, and there is no --val-split");
}

void add_those_that_need_another(IdleFlags& idle, const Options& options) {
  const Recipe& recipe = options.recipe;
  const bool is_constant = recipe.schedule == "constant";
  idle.add_if(recipe.optimizer == "sgd", "--betas,--eps", "without --optimizer adam or adamw");
  idle.add_if(is_constant, "--min-lr", "without --schedule cosine or linear");
  idle.add_if(is_constant && recipe.lr_warmup_fraction == 0, "--lr-decay-iters",
              "without --schedule cosine or linear");
  const bool is_models_default =
      !recipe.decay_all && architecture_of(options.description).defaults.contains("--decay-all");
  idle.add_if(recipe.weight_decay == 0 && !is_models_default, "--decay-all",
              "without --weight-decay");
  idle.add_if(!recipe.crops_and_resizes(), "--scale,--ratio,--train-interpolation",
              "without --augment rrc");
  idle.add_if(!recipe.model_ema, "--model-ema-decay", "without --model-ema");
  idle.add_if(!recipe.teacher_model_file.empty() && !recipe.mixes(), "--label-smoothing,--loss",
              "without --mixup or --cutmix, as a teacher replaces the labels");
  idle.add_if(recipe.teacher_model_file.empty(), "--teacher-model", "without --teacher-model-file");
  idle.add_if(!options.resume.empty() && options.resume != "auto", "--load", "with --resume FILE");
}

void add_those_of_a_run(IdleFlags& idle, const Options& options, const JobFacts& job) {
  const Recipe& recipe = options.recipe;
  idle.add_if(job.ranks == 1, "--no-sync,--bucket-mb", "on one rank");
  idle.add_if(job.ranks == 1, "--shard-optimizer", "on one rank, except on rounding");
  idle.add_if(
      options.given.contains("--global-batch-size") && recipe.batch_size > recipe.global_batch_size,
      "--batch-size", fmt::format("above the --global-batch-size of {}", recipe.global_batch_size));
  if (!job.resumes) return;
  // The same command line may start a run and resume it.
  idle.add_if(absolute_model_name(options.init) != job.record->init, "--init",
              "on a resume, which goes on from the checkpoint's weights");
  const bool has_deits_pipeline =
      (recipe.augment == "rrc,flip" || options.given.contains("--augment")) &&
      !recipe.train_interpolation.empty();
  idle.add_if(!has_deits_pipeline, "--aa",
              "on a resume, which keeps the checkpoint's augmentation and preprocessing");
}

}  // namespace

void warn_of_idle_flags(Options options, const JobFacts& job) {
  IdleFlags idle;
  add_those_of_other_commands_and_models(idle, options, job);
  add_those_of_other_data(idle, options, job);
  if (job.record != nullptr) {
    add_those_that_need_another(idle, options);
    add_those_of_a_run(idle, options, job);
  }
  idle.add_if(options.command != Command::tokenize && (options.reference || job.is_on_gpu),
              "--threads", options.reference ? "with --reference" : "on a GPU");
  idle.warn_of(options.chosen);
  for (const char* flag : {"--data-impl", "--distributed-backend", "--ddp-impl"}) {
    if (options.chosen.contains(flag)) note("{} is not needed: the program decides that", flag);
  }
}

}  // namespace ddp
