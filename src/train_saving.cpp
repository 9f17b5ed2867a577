// How the trainer saves, stops and resumes.
#include <algorithm>

#include "train.h"
#include "util/log.h"

namespace ddp {

// A signal reaches one rank, and clocks differ. So all ranks ask each other at the same step.
void Trainer::stop_if_asked() {
  constexpr int kOutOfTime = 1;  // below every stop signal's number
  // A process that has not yet trained goes on, or a short limit would requeue the job for ever.
  const bool late =
      burst_seconds_ > 0 && options_.time_limit.is_near(burst_seconds_ + 2 * save_seconds_);
  const auto reason =
      static_cast<int>(world_.max(std::max(pending_stop_signal(), late ? kOutOfTime : 0)));
  if (reason == 0) return;
  if (state_.step == 0) throw SharedError(stopped_early());

  std::string message;
  world_.on_root([&] {
    if (saved_step_ != state_.step) save_checkpoint();
    message = fmt::format(
        "stopped by {}; saved {}. To go on, repeat the command with --resume auto --output-dir {}",
        reason == kOutOfTime ? "the time limit" : signal_name(reason),
        folder_->last_good_checkpoint().string(), shell_word(folder_->path()));
  });
  save_report();
  throw SharedError({Status::stopped, message});
}

// The checkpoint comes first, since a resume can make the other files from it.
void Trainer::save_epoch() {
  // An epoch that --max-steps cut short is taken back if the run is extended.
  if (latest_is_best() && state_.position == plan_.epoch_samples) best_ = finite_weights();
  save_checkpoint();
  if (latest_is_best()) folder_->save_best(model_file(finite_weights(), record_.description));
  folder_->save_metrics(metrics_lines(record_.metrics));
}

void Trainer::save_end() {
  bool reported = false;
  world_.on_root([&] {
    folder_->save_model(model_file(finite_weights(), record_.description));
    reported = answers_.empty() && reports_end_at(folder_->report(), state_.step);
  });
  if (answers_.empty()) {  // the run had finished before
    if (world_.max(reported ? 1 : 0) != 0) return;
    evaluate_for_report();
  }
  save_report();
}

// The run's work is saved by now, so a report that cannot be is no failure.
void Trainer::save_report() {
  const Report report{record_,      state_.step, options_.command, profiler_.gather_times(),
                      test_images_, answers_};
  try {
    if (folder_ != nullptr) folder_->save_report(report_page(report));
  } catch (const Error& error) {
    note("warning: {}", error.what());
  }
}

void Trainer::save_checkpoint() {
  const ProfilerRange range(replica_.backend, "checkpoint");
  const Stopwatch stopwatch;
  folder_->save_checkpoint(state_.step, checkpoint_file({record_, progress_, finite_weights(),
                                                         optimizer_.state_dict(), best_}));
  saved_step_ = state_.step;
  save_seconds_ = std::max(save_seconds_, stopwatch.seconds());
}

void Trainer::resume(Checkpoint checkpoint) {
  progress_ = checkpoint.progress;
  try {
    if (state_.position > plan_.epoch_samples) throw bad_input("it stands past its epoch's end");
    replica_.model.load_state_dict(checkpoint.weights);
    optimizer_.load_state_dict(std::move(checkpoint.optimizer));
  } catch (const Error& error) {
    throw bad_input("cannot resume from the checkpoint: {}. Use a sound copy.", error.what());
  }
  const bool extends_an_epoch = epoch_is_recorded() && epoch_goes_on();
  if (extends_an_epoch) record_.metrics.pop_back();
  if (folder_ == nullptr) return;

  const Schedule& schedule = plan_.schedule;
  const int64_t planned = plan_.steps_of(checkpoint.record.recipe);
  if (out_of_steps()) {
    note("the run has done its {}; more --epochs would extend it", count_of(state_.step, "step"));
  } else if (schedule.kind != Schedule::constant && planned != schedule.total_steps) {
    note("warning: the {} schedule now ends at step {}, not {}, which moves the learning rate",
         recipe_.schedule, schedule.total_steps, planned);
  }

  best_ = std::move(checkpoint.best).value_or(Tensors());
  const Tensors& best = epoch_is_recorded() && latest_is_best() ? checkpoint.weights : best_;
  if (!best.empty()) folder_->save_best(model_file(best, record_.description));
  folder_->rewind_steps(state_.step - (progress_.line_is_due ? 1 : 0));
  folder_->save_metrics(metrics_lines(record_.metrics));
}

// The earliest wins a tie.
bool Trainer::latest_is_best() const {
  const auto best = std::ranges::max_element(record_.metrics, {}, &EpochMetrics::accuracy);
  return best + 1 == record_.metrics.end();
}

Tensors Trainer::finite_weights() const {
  Tensors weights = replica_.model.state_dict();
  if (const auto name = first_not_finite(weights)) throw diverged(*name);
  return weights;
}

Error Trainer::diverged(std::string_view what) const {
  const std::string checkpoint = folder_ != nullptr ? folder_->last_good_checkpoint() : "";
  return failure("{} became NaN or infinite by step {}, in epoch {}. {} Try a lower --lr than {}.",
                 what, state_.step, progress_.epoch,
                 checkpoint.empty() ? "No checkpoint was written before that."
                                    : fmt::format("The last good checkpoint is {}.", checkpoint),
                 recipe_.lr);
}

}  // namespace ddp
