#pragma once

#include "engine/core/files.h"
#include "engine/train/metrics.h"
#include "engine/train/replica.h"

namespace ddp {

// Names what the host does while it lives, for Nsight.
class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const char* name) : backend_(backend) {
    backend.open_range(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { backend_.close_range(); }

 private:
  Backend& backend_;
};

// Finds where a rank's time goes, and traces a few steps. It stands between the step and its
// reducer, and so sees every phase end. All ranks make the same calls.
class Profiler final : public Reducer {
 public:
  // `trace_file` is empty if none is wanted.
  Profiler(std::unique_ptr<Reducer> inner, Replica replica, Communicator& communicator,
           std::string trace_file);

  float sample_weight(int samples) const override { return inner_->sample_weight(samples); }
  void start_micro_batch(bool is_first, bool is_last) override;
  void finished(size_t offset) override;
  void all_reduce() override;
  void update(const StepState* state) override;

  const Reducer& inner() const { return *inner_; }

  // Returns how many of the steps to take: a burst is traced whole or not at all.
  int64_t start_burst(int64_t steps, int64_t steps_left);

  // How many of them come before the timed ones, which cannot be replayed from a recording.
  int64_t untimed_steps() const;

  // Before the first timed one.
  void time_steps();

  // Once the queued work has run. Returns the seconds that this rank did not wait.
  double end_burst(double seconds, double slowest);

  // Whether that was measured in the latest burst. A GPU's waits are only sampled now and then.
  bool is_fresh() const { return !queues_all_reduce_ || until_sample_ == kStepsBetweenSamples; }

  std::vector<RankTimes> gather_times() const;

 private:
  static constexpr int kStepsBetweenSamples = 200;

  void end_phase(const char* name, const char* layer = nullptr);
  void write_trace() const;

  std::unique_ptr<Reducer> inner_;
  Replica replica_;
  Communicator& communicator_;
  std::string trace_file_;
  bool queues_all_reduce_;  // as a GPU does, so that the host's clock says nothing of it
  bool reduces_ = replica_.world.size() > 1 || inner_->works_alone();
  int64_t steps_ = 0;
  int64_t untraced_ = 2;  // steps to go before the trace; the first are slower
  int64_t to_trace_;
  bool tracing_ = false;
  std::optional<Timeline> trace_;
  std::optional<Timeline> sample_;
  int64_t until_sample_ = 16;      // steps
  double sampled_all_reduce_ = 0;  // seconds a step
  double in_all_reduce_ = 0;       // seconds of this burst
  RankTimes times_;

  std::optional<ProfilerRange> burst_range_;
  std::optional<ProfilerRange> batch_range_;
  Timeline* timeline_ = nullptr;  // of this step, if it is timed
  Stamp phase_start_;
  bool in_backward_ = false;
};

// Whether it starts as a trace's file does.
bool is_a_trace(const OpenFile& file);

}  // namespace ddp
