#pragma once

#include "engine/core/files.h"
#include "engine/train/metrics.h"
#include "engine/train/step.h"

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

// Finds where a rank's time goes, and traces a few steps. All ranks make the same calls.
class Profiler final : public Step::Observer {
 public:
  // `trace_file` is empty if none is wanted.
  Profiler(Replica replica, Communicator& communicator, std::string trace_file);

  void begin(const Step::Phase& phase, const MicroBatch& batch) override;
  void end(const Step::Phase& phase) override;

  // Returns how many of the steps to take: a burst is traced whole or not at all.
  int64_t start_burst(int64_t steps, int64_t steps_left);

  // How many of the burst's steps come before the timed ones, which no recording can replay.
  int64_t untimed_steps() const;

  // Before the first timed one.
  void time_steps();

  // Once the queued work has run. Returns the seconds that this rank did not wait.
  double end_burst(double seconds, double slowest);

  // Whether the waits were measured in the latest burst. A GPU's waits are only sampled now and
  // then.
  bool is_fresh() const { return !queues_all_reduce_ || until_sample_ == kStepsBetweenSamples; }

  std::vector<RankTimes> gather_times() const;

 private:
  static constexpr int kStepsBetweenSamples = 200;

  void add_span(const char* name, const char* layer = nullptr);
  void write_trace() const;

  Replica replica_;
  Communicator& communicator_;
  std::string trace_file_;
  bool queues_all_reduce_;  // as a GPU does, so that the host's clock says nothing of it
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
  std::optional<ProfilerRange> phase_range_;
  Timeline* timeline_ = nullptr;  // of this step, if it is timed
  Stamp phase_start_;
  std::optional<Stopwatch> in_collective_;
};

// Whether it starts as a trace's file does.
bool is_a_trace(const OpenFile& file);

}  // namespace ddp
