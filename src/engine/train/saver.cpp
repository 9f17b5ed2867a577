#include "engine/train/saver.h"

#include <algorithm>

#include "engine/core/log.h"
#include "engine/core/staged_writer.h"
#include "engine/train/broadcast.h"
#include "engine/train/profiler.h"

namespace ddp {

Saver::Saver(Replica replica, OptimizerState optimizer, const TrainConfig& config, Run& run,
             RunFolder* folder, Verifier* verifier, TimeSplit& times)
    : replica_(replica),
      optimizer_(optimizer),
      config_(config),
      run_(run),
      folder_(folder),
      verifier_(verifier),
      times_(times) {
  if (folder != nullptr) staging_ = replica.backend.allocate_on_host(StagedWriter::kStagingBytes);
  if (verifier != nullptr) verifier->before_failing = [this] { finish_before_failing(); };
}

void Saver::save(bool may_overlap, const std::function<Writing(const Downloader&)>& prepare) {
  finish();
  const TimeSplit::Interlude saving(times_, TimeSplit::saving);
  const ProfilerRange range(replica_.backend, "checkpoint");
  if (verifier_ != nullptr) verifier_->verify(run_.step());
  // A sharded optimizer needs all ranks for its save, and the drift is that of the epoch's end.
  may_overlap = may_overlap && !config_.step.shard_optimizer && !config_.step.no_sync;
  optimizer_.on_root([&] {
    Snapshot* copy = may_overlap && !folder_->holds_earlier_run() ? snapshot() : nullptr;
    const Writing write =
        prepare(copy != nullptr ? copy->downloader() : replica_.backend.downloader());
    if (!write) return;
    if (const auto name = replica_.model.first_not_finite()) throw divergence_of(*name);
    TensorWriting how{.staging = staging_};
    // The state is checked again after the writing, which takes long enough for a bit to flip.
    if (verifier_ != nullptr) how.before_keeping = verifier_->check_for_saving(copy);
    if (copy == nullptr) return write(how);
    copy->take();
    writing_ = std::async(std::launch::async, [=] {
      copy->attach_thread();
      write(how);
    });
  });
  is_under_way_ = may_overlap && world_.max(writing_.valid() ? 1 : 0) != 0;
}

// It is made at the first save, when the steps have taken the memory that they need.
Snapshot* Saver::snapshot() {
  if (!snapshot_) {
    Arrays arrays = replica_.model.arrays();
    std::ranges::copy(optimizer_.arrays(), std::back_inserter(arrays));
    snapshot_ = Snapshot::if_possible(replica_.backend, arrays);
  }
  return snapshot_.get();
}

void Saver::finish() {
  const TimeSplit::Interlude saving(times_, TimeSplit::saving);
  const auto epochs = std::exchange(epochs_under_way_, {});
  if (std::exchange(is_under_way_, false)) world_.on_root([&] { writing_.get(); });
  for (const auto& tell_of_epoch : epochs) tell_of_epoch();
}

// The save under way is of an earlier state, and will be the last good one.
void Saver::finish_before_failing() try { finish(); } catch (const SharedError& error) {
  if (world_.is_root()) note("warning: {}", error.what());
}

void Saver::announce_epochs_once_saved() {
  epochs_under_way_ = std::exchange(unsaved_epochs_, {});
  if (!is_under_way_) finish();
}

void Saver::finish_if_written() {
  if (!is_under_way_) return;
  const bool is_writing =
      writing_.valid() && writing_.wait_for(Seconds(0)) != std::future_status::ready;
  if (world_.max(is_writing ? 1 : 0) == 0) finish();
}

void Saver::start_checkpoint() {
  save(/*may_overlap=*/true, std::bind_front(&Saver::checkpoint_writing, this));
  announce_epochs_once_saved();
}

void Saver::save_checkpoint() {
  save(/*may_overlap=*/false, [&](const Downloader& download) {
    return saved_step_ != run_.step() ? checkpoint_writing(download) : nullptr;
  });
  announce_epochs_once_saved();
}

Saver::Writing Saver::checkpoint_writing(const Downloader& download) {
  const Model& model = replica_.model;
  Checkpoint checkpoint{.metadata = config_.checkpoint_metadata,
                        .metrics = run_.metrics,
                        .progress = run_.progress,
                        .weights = model.state_dict(download),
                        .optimizer = optimizer_.state_dict(download),
                        .average = model.average_state_dict(download),
                        .best_is_latest = best_step_ == run_.step()};
  checkpoint.metadata.insert(config_.model_metadata.begin(), config_.model_metadata.end());
  return [this, checkpoint](const TensorWriting& how) mutable {
    const Stopwatch stopwatch;
    try {
      if (!checkpoint.best_is_latest) best_.require_unchanged();
    } catch (const Error& error) {
      note("warning: the best model so far is lost: {}", error.what());
      best_ = {};
    }
    checkpoint.best = best_.tensors;
    const int64_t step = checkpoint.progress.state.step;
    latest_ = folder_->save_checkpoint(step, checkpoint_file(std::move(checkpoint)), how);
    saved_step_ = step;
    since_save_ = {};
    longest_save_ = std::max<double>(longest_save_, stopwatch.seconds());
  };
}

void Saver::save_step(const StepMetrics& metrics) {
  world_.on_root([&] { folder_->append_step(step_line(metrics)); });
}

// The checkpoint comes first, since a resume can make the other files from it.
void Saver::start_epoch_save(const std::function<void()>& when_saved) {
  finish();
  unsaved_epochs_.emplace_back([this, when_saved, epochs = run_.metrics.size()] {
    world_.on_root([&] { folder_->save_metrics(std::span(run_.metrics).first(epochs)); });
    when_saved();
  });
  // A checkpoint has all epochs' metrics, so with many short ones, saving would take over.
  const bool can_wait = run_.metrics.size() > 100 && run_.steps_left() > 0 &&
                        !config_.step.no_sync &&
                        world_.max(world_.is_root() ? since_save_.seconds() : 0) < 1;
  if (can_wait && !run_.metrics.back().is_best) return;
  save(/*may_overlap=*/run_.steps_left() > 0,
       std::bind_front(&Saver::epoch_writing, this, !can_wait));
  if (!can_wait) announce_epochs_once_saved();
}

Saver::Writing Saver::epoch_writing(bool has_checkpoint, const Downloader& download) {
  const int64_t step = run_.step();
  const bool is_best = run_.metrics.back().is_best;
  // An epoch that the limit on steps cut short is taken back if the run is extended.
  if (is_best && run_.epoch_is_whole()) best_step_ = step;
  Writing checkpoint = has_checkpoint ? checkpoint_writing(download) : nullptr;
  if (!is_best) return checkpoint;
  return [=, this, stays_best = best_step_ == step](const TensorWriting& how) {
    if (checkpoint) checkpoint(how);
    SavedTensors saved = folder_->save_best(result_file(step, download), how);
    if (stays_best) best_ = std::move(saved);
  };
}

void Saver::save_model(const std::string& name) {
  save(/*may_overlap=*/false, [&](const Downloader& download) {
    return [this, name, download](const TensorWriting& how) {
      const std::string digest = Digester(replica_.backend).digest_of(replica_.model.arrays());
      TensorFile file = result_file(run_.step(), download);
      file.metadata["step"] = std::to_string(run_.step());
      folder_->save(name, file, how);
      note("digest of the weights: {}", digest);
    };
  });
}

// What a checkpoint has just fetched is not fetched again.
TensorFile Saver::result_file(int64_t step, const Downloader& download) const {
  const Model& model = replica_.model;
  if (saved_step_ == step && !latest_.was_written_to())
    return {model_tensors(latest_.tensors), config_.model_metadata};
  return {config_.step.ema_decay ? model.average_state_dict(download) : model.state_dict(download),
          config_.model_metadata};
}

void Saver::save_batch(StateDict tensors) {
  const TimeSplit::Interlude saving(times_, TimeSplit::saving);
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

// Epochs that were waiting for a checkpoint are told of too, since their losses show what happened.
SharedError Saver::diverged(std::string_view what) {
  finish_before_failing();
  announce_epochs_once_saved();
  return divergence_of(what);
}

SharedError Saver::divergence_of(std::string_view what) const {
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
    best_.tensors = std::move(checkpoint.best).value_or(StateDict());
    if (checkpoint.best_is_latest) best_step_ = run_.step();
    if (run_.epoch_is_recorded() && run_.metrics.back().is_best && !checkpoint.best_is_latest) {
      folder_->save_best({checkpoint.result(), config_.model_metadata});
    } else if (!best_.tensors.empty()) {
      best_ = folder_->save_best({best_.tensors, config_.model_metadata});
    }
    folder_->rewind_steps(run_.step() - (run_.progress.line_is_due ? 1 : 0));
    folder_->save_metrics(run_.metrics);
    if (saves_again && run_.steps_left() > 0)
      checkpoint_writing(replica_.backend.downloader())({.staging = staging_});
  });
}

}  // namespace ddp
