#pragma once

#include <atomic>
#include <future>

#include "engine/train/optimizer_state.h"
#include "engine/train/plan.h"
#include "engine/train/time_split.h"
#include "engine/train/verifier.h"

namespace ddp {

// Keeps a run in its folder, and brings it back. All ranks make these calls together, and rank 0
// alone writes: the replicas are equal, so its own is the run.
class Saver {
 public:
  // `folder` is null on all ranks but 0. With a verifier, only what that has passed is saved.
  Saver(Replica replica, OptimizerState optimizer, const TrainConfig& config, Run& run,
        RunFolder* folder, Verifier* verifier, TimeSplit& times);

  // See Trainer::resume().
  void resume(Checkpoint checkpoint, bool saves_again);

  // Where the device can take a snapshot, these two may return while a thread is still writing it.
  // Each first finishes the save before it.
  void start_checkpoint();
  void start_epoch_save(const std::function<void()>& when_saved);

  // They throw what the writing threw.
  void finish();
  void finish_if_written();

  // For a run that ends with another error: it only warns.
  void finish_before_failing();

  void save_checkpoint();
  void save_step(const StepMetrics& metrics);
  void save_model(const std::string& name);
  void save_batch(StateDict tensors);

  // The ways in which a run ends early, with where to go on from.
  SharedError stopped(std::string_view reason) const;
  Error failed_to_load(const Error& cause) const;
  SharedError diverged(std::string_view what);

  // The most that it may take to finish the save under way and to make another.
  double seconds_to_stop() const { return (is_under_way_ ? 3 : 2) * longest_save_; }

 private:
  // Writes files. It holds all that it needs of the run, which may go on meanwhile.
  using Writing = std::function<void(const TensorWriting&)>;

  // `prepare` runs on rank 0, and returns null if there is nothing to write.
  void save(bool may_overlap, const std::function<Writing(const Downloader&)>& prepare);
  Snapshot* snapshot();
  Writing checkpoint_writing(const Downloader& download);
  Writing epoch_writing(bool has_checkpoint, const Downloader& download);
  void announce_epochs_once_saved();
  SharedError divergence_of(std::string_view what) const;
  TensorFile result_file(int64_t step, const Downloader& download) const;
  void load(Checkpoint& checkpoint);

  Replica replica_;
  World& world_ = replica_.world;
  OptimizerState optimizer_;
  const TrainConfig& config_;
  Run& run_;
  RunFolder* folder_;
  Verifier* verifier_;
  TimeSplit& times_;
  std::shared_ptr<void> staging_;
  std::unique_ptr<Snapshot> snapshot_;  // optional
  int64_t best_step_ = 0;               // 0 where it is not known
  bool is_under_way_ = false;           // the same on all ranks

  // Each tells of an epoch, once a checkpoint holds that.
  std::vector<std::function<void()>> unsaved_epochs_, epochs_under_way_;

  // While a save is under way, these belong to its thread.
  SavedTensors best_;       // of the whole epochs
  SavedTensors latest_;     // this process's latest checkpoint
  int64_t saved_step_ = 0;  // of that
  Stopwatch since_save_;

  std::atomic<double> longest_save_ = 0;
  std::future<void> writing_;  // last, since its destructor waits for the thread
};

}  // namespace ddp
