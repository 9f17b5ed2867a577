#include "engine/train/saver.h"

#include <algorithm>

#include "engine/core/log.h"
#include "engine/train/broadcast.h"
#include "engine/train/profiler.h"

namespace ddp {

// The state is checked again after the writing, which takes long enough for a bit to flip.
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
  Checkpoint checkpoint{.metadata = config_.checkpoint_metadata,
                        .metrics = run_.metrics,
                        .progress = run_.progress,
                        .weights = finite(model.state_dict()),
                        .optimizer = optimizer_.state_dict(),
                        .average = model.average_state_dict(),
                        .best = best_,
                        .best_is_latest = best_is_latest};
  checkpoint.metadata.insert(config_.model_metadata.begin(), config_.model_metadata.end());
  folder_->save_checkpoint(run_.step(), checkpoint_file(std::move(checkpoint)));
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
    const std::vector<EpochMetrics>& metrics = run_.metrics;
    const bool is_best = latest_is_best();
    // An epoch that the limit on steps cut short is taken back if the run is extended.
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
  world_.on_root([&] {
    folder_->save(fmt::format("batch-{}.safetensors", run_.step()),
                  TensorFile{std::move(tensors), {}});
  });
}

SharedError Saver::stopped(std::string_view reason) const {
  if (folder_ == nullptr) return SharedError({Status::stopped, ""});
  const Error error(Status::stopped, fmt::format("stopped by {}; saved {}.", reason,
                                                 folder_->last_good_checkpoint().string()));
  return SharedError(error.with(advice::kResume, shell_word(folder_->path())));
}

Error Saver::failed_to_load(const Error& cause) const {
  if (folder_ == nullptr || folder_->last_good_checkpoint().empty()) return cause;
  const Error error(cause.status, fmt::format("{}\nThe work so far is saved in {}.", cause.what(),
                                              folder_->last_good_checkpoint().string()));
  return error.with(advice::kResume, shell_word(folder_->path()));
}

SharedError Saver::diverged(std::string_view what) const {
  const Wording& wording = world_.wording();
  const std::string checkpoint = folder_ != nullptr ? folder_->last_good_checkpoint() : "";
  std::string fix = wording.say(advice::kLowerRate, run_.plan.schedule.lr);
  // The statistics of a few samples can multiply the gradients by thousands.
  const int64_t last_batch = run_.plan.pass_samples % run_.plan.global_batch_size;
  if (last_batch > 1 && last_batch < 8 * world_.size() && replica_.model.has_batch_norm())
    fix += wording.say(advice::kDropLastBatch, last_batch);
  return SharedError(failure(
      "{} became NaN or infinite by step {}, in epoch {}. {} {}.{}", what, run_.step(),
      run_.epoch(),
      checkpoint.empty() ? "No checkpoint was written before that."
                         : fmt::format("The last good checkpoint is {}.", checkpoint),
      fix,
      verifier_ == nullptr
          ? ""
          : " If it does not happen again on a resume, a rank's memory or arithmetic has failed. " +
                verifier_->last_verified()));
}

// Only rank 0 has the checkpoint's tensors.
void Saver::load(Checkpoint& checkpoint) {
  optimizer_.on_root([&] {
    try {
      if (run_.samples_left() < 0) throw bad_input("it stands past its epoch's end");
      if (config_.step.ema_decay && checkpoint.average.empty())
        throw bad_input("it has no ema.* for {}", world_.wording().say(advice::kMovingAverage));
      replica_.model.load_state_dict(checkpoint.weights, checkpoint.average);
      optimizer_.load_state_dict(std::move(checkpoint.optimizer));
    } catch (const Error& error) {
      throw bad_input("cannot resume from the checkpoint: {}. Use a valid copy.",
                      world_.wording().apply(error).what());
    }
  });
  broadcast(world_, replica_.backend, replica_.model);
  optimizer_.broadcast();
}

void Saver::resume(Checkpoint checkpoint, bool saves_again) {
  run_.progress = checkpoint.progress;
  run_.metrics = std::move(checkpoint.metrics);
  load(checkpoint);
  const bool extends_an_epoch =
      run_.epoch_is_recorded() && run_.epoch_goes_on() && !run_.epoch_is_whole();
  if (extends_an_epoch) run_.metrics.pop_back();

  optimizer_.on_root([&] {
    best_ = std::move(checkpoint.best).value_or(StateDict());
    if (checkpoint.best_is_latest) best_step_ = run_.step();
    if (run_.epoch_is_recorded() && latest_is_best() && !checkpoint.best_is_latest) {
      folder_->save_best({checkpoint.result(), config_.model_metadata});
    } else if (!best_.empty()) {
      best_ = folder_->save_best({best_, config_.model_metadata});
    }
    folder_->rewind_steps(run_.step() - (run_.progress.line_is_due ? 1 : 0));
    folder_->save_metrics(run_.metrics);
    if (saves_again && run_.steps_left() > 0) write_checkpoint();
  });
}

// The earliest wins a tie.
bool Saver::latest_is_best() const {
  const std::vector<EpochMetrics>& metrics = run_.metrics;
  return std::ranges::max_element(metrics, {}, &EpochMetrics::accuracy) + 1 == metrics.end();
}

TensorFile Saver::result_file() const {
  const Model& model = replica_.model;
  return {finite(config_.step.ema_decay ? model.average_state_dict() : model.state_dict()),
          config_.model_metadata};
}

StateDict Saver::finite(StateDict weights) const {
  if (const auto name = first_not_finite(weights)) throw diverged(*name);
  return weights;
}

}  // namespace ddp
