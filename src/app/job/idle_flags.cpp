#include "app/job/job.h"

#include "app/data/hub.h"
#include "app/data/synthetic.h"
#include "app/data/text/text_source.h"
#include "app/models/models.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// For each flag that would do nothing, the end of the sentence that says why. The first one holds.
class IdleFlags {
 public:
  void add_if(bool is_idle, std::initializer_list<Flag> flags, const std::string& reason) {
    for (const Flag flag : flags) {
      if (is_idle) by_name_.emplace(row_of(flag).flag(), std::pair(flag, reason));
    }
  }

  void warn_of(const std::set<Flag>& chosen) const {
    // A script may give these to every command, and nobody expects them to change a result.
    const std::set of_the_machine{Flag::mirror, Flag::device, Flag::threads, Flag::num_workers};
    for (const auto& [name, idle] : by_name_) {
      const auto& [flag, reason] = idle;
      if (!chosen.contains(flag)) continue;
      note("{}{} has no effect {}", of_the_machine.contains(flag) ? "" : "warning: ", name, reason);
    }
  }

 private:
  std::map<std::string, std::pair<Flag, std::string>> by_name_;
};

void add_those_of_other_commands_and_models(IdleFlags& idle, const Job& job) {
  const std::string& model = job.description.model;
  const std::string command = name_of(job.command);
  for (const Setting& setting : all_flags()) {
    const Flag flag = setting.key;
    idle.add_if(!setting.is_read_by(job.command), {flag}, "in " + command);
    if (job.command == Command::tokenize) continue;
    const Texts takers = only_for(setting.flag(), model);
    const bool is_teachers = job.record.teacher_sizes.contains(setting.flag());
    idle.add_if(!takers.empty() && !is_teachers, {flag},
                fmt::format("without --model {}", fmt::join(takers, " or ")));
    idle.add_if(job.is_of_text() && (setting.is(kOfImages) || setting.is(kNotForText)), {flag},
                fmt::format("with --model {}, which reads text", model));
  }
  idle.add_if(job.description.model_type.empty(), {Flag::att_prob_quantizer_type},
              "without --model-type extra-res");
}

void add_those_of_other_data(IdleFlags& idle, const Job& job) {
  const bool is_of_text = job.is_of_text() || job.command == Command::tokenize;
  idle.add_if(!is_of_text, {Flag::json_keys, Flag::split_sentences, Flag::data_impl}, "on images");
  // find_text() lists the folder again, so it is called only if one of its two flags was given.
  const bool has_layout =
      job.chosen.contains(Flag::json_keys) || job.chosen.contains(Flag::split_sentences);
  idle.add_if(has_layout && job.corpus && !find_text(job.data_dir, {}, {}).prefix.empty(),
              {Flag::json_keys, Flag::split_sentences}, "on a corpus that is tokenized already");
  idle.add_if(!is_of_text && job.command == Command::eval,
              {Flag::seed, Flag::no_shuffle, Flag::global_batch_size}, "in eval of images");
  idle.add_if(job.command == Command::predict,
              {Flag::class_order, Flag::hold_out, Flag::seq_length}, "in predict");
  const bool gets_only_a_model = job.command == Command::download && is_on_hub(job.init) &&
                                 !job.is_given(Flag::dataset) && !job.is_given(Flag::data_dir);
  idle.add_if(gets_only_a_model, {Flag::mirror, Flag::subset, Flag::label_column, Flag::stream},
              "without --dataset or --data_dir");
  if (is_of_text || (!job.trains() && job.command != Command::eval)) return;
  const Splits& data = job.images;
  const bool has_model =
      job.command == Command::eval || !job.init.empty() || !job.recipe.teacher_model_file.empty();
  idle.add_if(job.description.dataset == kSynthetic, {Flag::mirror}, "with --dataset synthetic");
  // A recipe always names a folder.
  idle.add_if(job.description.dataset == kSynthetic && job.config.empty(), {Flag::data_dir},
              "with --dataset synthetic");
  idle.add_if(job.command == Command::eval && job.description.image_size.empty() &&
                  job.description.crop_pct == 0,
              {Flag::interpolation}, "without --image-size or --crop-pct");
  idle.add_if(job.command == Command::eval && !data.test.is_streamed, {Flag::num_workers},
              "on images in memory");
  idle.add_if(data.is_users_own, {Flag::mirror}, "on your own files");
  idle.add_if(data.format != Format::csv, {Flag::label_column}, "without a CSV file");
  idle.add_if(job.description.dataset == kSynthetic || data.format == Format::image_folder ||
                  data.format == Format::webdataset || data.format == Format::cifar,
              {Flag::subset}, "without IDX, CSV or NumPy files");
  idle.add_if(data.format != Format::image_folder && (data.class_names.empty() || !has_model),
              {Flag::class_order}, "without class folders");
  idle.add_if(!data.holds_out_test_set && job.recipe.val_split == 0, {Flag::hold_out},
              "where the data has a test set, and there is no --val-split");
}

void add_those_that_need_another(IdleFlags& idle, const Job& job) {
  const Recipe& recipe = job.recipe;
  const bool is_constant = recipe.schedule == "constant";
  idle.add_if(recipe.optimizer == "sgd", {Flag::betas, Flag::eps},
              "without --optimizer adam or adamw");
  idle.add_if(is_constant, {Flag::min_lr}, "without --schedule cosine or linear");
  idle.add_if(is_constant && recipe.lr_warmup_fraction == 0, {Flag::lr_decay_iters},
              "without --schedule cosine or linear");
  const bool is_models_default =
      !recipe.decay_all && architecture_of(job.description).defaults.contains("--decay-all");
  idle.add_if(recipe.weight_decay == 0 && !is_models_default, {Flag::decay_all},
              "without --weight-decay");
  idle.add_if(!recipe.crops_and_resizes(), {Flag::scale, Flag::ratio, Flag::train_interpolation},
              "without --augment rrc");
  idle.add_if(!recipe.model_ema, {Flag::model_ema_decay}, "without --model-ema");
  idle.add_if(!recipe.teacher_model_file.empty() && !recipe.mixes(),
              {Flag::label_smoothing, Flag::loss},
              "without --mixup or --cutmix, as a teacher replaces the labels");
  idle.add_if(recipe.teacher_model_file.empty(), {Flag::teacher_model},
              "without --teacher-model-file");
  idle.add_if(!job.resume.empty() && job.resume != "auto", {Flag::load}, "with --resume FILE");
}

void add_those_of_a_run(IdleFlags& idle, const Job& job, int ranks) {
  const Recipe& recipe = job.recipe;
  idle.add_if(job.is_trial(), {Flag::print_ops}, "in check");
  const bool tests =
      !job.corpus || (job.eval_iters != 0 && job.corpus->count(TextData::validation) != 0);
  idle.add_if(!tests, {Flag::patience}, "without a validation part to evaluate");
  idle.add_if(ranks == 1, {Flag::no_sync, Flag::bucket_mb}, "on one rank");
  idle.add_if(ranks == 1, {Flag::shard_optimizer}, "on one rank, except on rounding");
  idle.add_if(job.is_given(Flag::global_batch_size) && recipe.batch_size > recipe.global_batch_size,
              {Flag::batch_size},
              fmt::format("above the --global-batch-size of {}", recipe.global_batch_size));
  if (!job.resumes()) return;
  // The same command line may start a run and resume it.
  idle.add_if(absolute_model_name(job.init) != job.record.init, {Flag::init},
              "on a resume, which goes on from the checkpoint's weights");
  const bool has_deits_pipeline = (recipe.augment == "rrc,flip" || job.is_given(Flag::augment)) &&
                                  !recipe.train_interpolation.empty();
  idle.add_if(!has_deits_pipeline, {Flag::aa},
              "on a resume, which keeps the checkpoint's augmentation and preprocessing");
}

}  // namespace

void warn_of_idle_flags(const Job& job, int ranks, bool is_on_gpu) {
  IdleFlags idle;
  add_those_of_other_commands_and_models(idle, job);
  add_those_of_other_data(idle, job);
  if (job.trains()) {
    add_those_that_need_another(idle, job);
    add_those_of_a_run(idle, job, ranks);
  }
  idle.add_if(job.command != Command::tokenize && (job.reference || is_on_gpu), {Flag::threads},
              job.reference ? "with --reference" : "on a GPU");
  idle.warn_of(job.chosen);
  for (const Flag flag : {Flag::data_impl, Flag::distributed_backend, Flag::ddp_impl}) {
    if (job.chosen.contains(flag))
      note("{} is not needed: the program decides that", row_of(flag).flag());
  }
}

}  // namespace ddp
