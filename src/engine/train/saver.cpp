#include "engine/train/saver.h"

#include <algorithm>

#include "engine/core/log.h"
#include "engine/train/broadcast.h"
#include "engine/train/profiler.h"

namespace ddp {

// Writing takes long enough for a bit to change meanwhile.
void Saver::save_verified(const std::function<void()>& write) {
  if (verifier_ != nullptr) verifier_->verify(run_.step());
  if (verifier_ != nullptr && folder_ != nullptr)
    folder_->before_keeping = [verifier = verifier_, step = run_.step()] {
      verifier->require_unchanged(step);
    };
  optimizer_.on_root(write);
}

void Saver::save_checkpoint() {
  save_verified([&] {
    if (saved_step_ != run_.step()) write_checkpoint();
  });
}

void Saver::write_checkpoint() {
  const ProfilerRange range(replica_.backend, "checkpoint");
  const Stopwatch stopwatch;
  const bool best_is_latest = best_step_ == run_.step();
  try {
    if (!best_is_latest && first_not_finite(best_)) throw failure("its file was changed");
  } catch (const Error& error) {
    note("warning: the best model so far is lost: {}", error.what());
    best_.clear();
  }
  const Model& model = replica_.model;
  folder_->save_checkpoint(run_.step(), checkpoint_file({.record = run_.record,
                                                         .progress = run_.progress,
                                                         .weights = finite(model.state_dict()),
                                                         .optimizer = optimizer_.state_dict(),
                                                         .best = best_,
                                                         .best_is_latest = best_is_latest,
                                                         .average = model.average_state_dict()}));
  saved_step_ = run_.step();
  since_save_ = {};
  longest_save_ = std::max(longest_save_, stopwatch.seconds());
}

void Saver::save_step(const StepMetrics& metrics) {
  world_.on_root([&] { folder_->append_step(step_line(metrics)); });
}

// The checkpoint comes first, since a resume can make the other files from it.
void Saver::save_epoch() {
  save_verified([&] {
    const std::vector<EpochMetrics>& metrics = run_.record.metrics;
    const bool is_best = latest_is_best();
    // An epoch that --max-steps cut short is taken back if the run is extended.
    if (is_best && run_.epoch_is_whole()) best_step_ = run_.step();
    // A checkpoint has all epochs' metrics, so with many short ones, saving would take over.
    const bool can_wait =
        metrics.size() > 100 && since_save_.seconds() < 1 && run_.steps_left() > 0;
    if (!can_wait) write_checkpoint();
    if (is_best) {
      StateDict saved = folder_->save_best(result_file());
      if (best_step_ == run_.step()) best_ = std::move(saved);
    }
    folder_->save_metrics(metrics);
  });
}

void Saver::save_model() {
  const std::string digest =
      world_.is_root() ? digest_of(replica_.backend, replica_.model.arrays()) : "";
  save_verified([&] {
    folder_->save_model(result_file());
    note("digest of the weights: {}", digest);
  });
}

void Saver::save_batch(StateDict tensors) {
  world_.on_root([&] { folder_->save_batch(run_.step(), {std::move(tensors), {}}); });
}

bool Saver::has_final_report() const {
  bool has = false;
  world_.on_root([&] { has = reports_end_at(folder_->report(), run_.step()); });
  return world_.max(has ? 1 : 0) != 0;
}

// The run's work is saved by now, so a report that cannot be is no failure.
void Saver::save_report(Report report) const {
  if (folder_ == nullptr) return;
  try {
    report.step_lines = folder_->step_lines();
    folder_->save_report(report_page(report));
  } catch (const Error& error) {
    note("warning: {}", error.what());
  }
}

SharedError Saver::stopped(std::string_view reason) const {
  if (folder_ == nullptr) return SharedError({Status::stopped, ""});
  return SharedError(
      {Status::stopped,
       fmt::format("stopped by {}; saved {}. To go on, repeat the command with --resume auto "
                   "--output-dir {}",
                   reason, folder_->last_good_checkpoint().string(), shell_word(folder_->path()))});
}

// The run's samples are fixed, so a file that is taken away makes another data set.
SharedError Saver::starved(const Error& cause) const {
  if (folder_ == nullptr || folder_->last_good_checkpoint().empty()) return SharedError(cause);
  const char* of_files =
      "\nA resume needs a valid image under each name, so replace the file and do not remove it. "
      "`ddp_mnist download --stream`, with this run's flags for the data, names all bad files.";
  return SharedError(
      {cause.status,
       fmt::format(
           "{}\nThe work so far is saved in {}. To go on, repeat the command "
           "with --resume auto --output-dir {}{}",
           cause.what(), folder_->last_good_checkpoint().string(), shell_word(folder_->path()),
           cause.status == Status::bad_input && !run_.record.description.input.empty() ? of_files
                                                                                       : "")});
}

SharedError Saver::diverged(std::string_view what) const {
  const std::string checkpoint = folder_ != nullptr ? folder_->last_good_checkpoint() : "";
  // The statistics of a few samples can multiply the gradients by thousands.
  const int64_t last_batch = run_.plan.epoch_samples % run_.record.recipe.global_batch_size;
  const bool is_few = last_batch > 1 && last_batch < 8 * world_.size();
  return SharedError(failure(
      "{} became NaN or infinite by step {}, in epoch {}. {} Try a lower --lr than {}{}.{}", what,
      run_.step(), run_.epoch(),
      checkpoint.empty() ? "No checkpoint was written before that."
                         : fmt::format("The last good checkpoint is {}.", checkpoint),
      run_.record.recipe.lr,
      is_few && replica_.model.has_batch_norm()
          ? fmt::format(", or --drop-last to spare batch norm the last batch of {}", last_batch)
          : "",
      verifier_ == nullptr
          ? ""
          : " If it does not happen again on a resume, a rank's memory or arithmetic has failed. " +
                verifier_->last_verified()));
}

// Rank 0 alone can read its tensors.
void Saver::load(Checkpoint& checkpoint) {
  optimizer_.on_root([&] {
    try {
      if (run_.samples_left() < 0) throw bad_input("it stands past its epoch's end");
      if (run_.record.recipe.model_ema && checkpoint.average.empty())
        throw bad_input("it has no ema.* for --model-ema");
      replica_.model.load_state_dict(checkpoint.weights, checkpoint.average);
      optimizer_.load_state_dict(std::move(checkpoint.optimizer));
    } catch (const Error& error) {
      throw bad_input("cannot resume from the checkpoint: {}. Use a valid copy.", error.what());
    }
  });
  broadcast(world_, replica_.backend, replica_.model);
  optimizer_.broadcast();
}

void Saver::resume(Checkpoint checkpoint) {
  RunRecord& record = run_.record;
  run_.progress = checkpoint.progress;
  load(checkpoint);
  const bool extends_an_epoch =
      run_.epoch_is_recorded() && run_.epoch_goes_on() && !run_.epoch_is_whole();
  if (extends_an_epoch) record.metrics.pop_back();

  optimizer_.on_root([&] {
    const Schedule& schedule = run_.plan.schedule;
    const int64_t planned = run_.plan.steps_of(checkpoint.record.recipe);
    if (run_.steps_left() <= 0) {
      note("the run has done its {}; more {} would extend it", count_of(run_.step(), "step"),
           run_.plan.interval == 0 ? "--epochs" : "--train-iters");
    } else if (schedule.kind != Schedule::constant && schedule.decay_steps == 0 &&
               planned != schedule.total_steps) {
      note("warning: the {} schedule now ends at step {}, not {}, which moves the learning rate",
           record.recipe.schedule, schedule.total_steps, planned);
    }

    best_ = std::move(checkpoint.best).value_or(StateDict());
    if (checkpoint.best_is_latest) best_step_ = run_.step();
    if (run_.epoch_is_recorded() && latest_is_best() && !checkpoint.best_is_latest) {
      folder_->save_best(model_file(checkpoint.result(), record.description));
    } else if (!best_.empty()) {
      best_ = folder_->save_best(model_file(best_, record.description));
    }
    folder_->rewind_steps(run_.step() - (run_.progress.line_is_due ? 1 : 0));
    folder_->save_metrics(record.metrics);
    // Should the agents that the checkpoint names leave, the new ones must know it for their own.
    if (record.agents != checkpoint.record.agents && run_.steps_left() > 0) write_checkpoint();
  });
}

// The earliest wins a tie.
bool Saver::latest_is_best() const {
  const std::vector<EpochMetrics>& metrics = run_.record.metrics;
  return std::ranges::max_element(metrics, {}, &EpochMetrics::accuracy) + 1 == metrics.end();
}

TensorFile Saver::result_file() const {
  const Model& model = replica_.model;
  return model_file(
      finite(run_.record.recipe.model_ema ? model.average_state_dict() : model.state_dict()),
      run_.record.description);
}

StateDict Saver::finite(StateDict weights) const {
  if (const auto name = first_not_finite(weights)) throw diverged(*name);
  return weights;
}

}  // namespace ddp
