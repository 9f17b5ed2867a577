#pragma once

#include "output/report.h"
#include "replica.h"

namespace ddp {

// Finds where a rank's time goes, and traces a few steps. It stands between the step and the
// communicator, to time the sums. All ranks make the same calls.
class Profiler final : public Communicator {
 public:
  // `trace_file` is empty if none is wanted.
  Profiler(Replica replica, Communicator& communicator, std::string trace_file);

  std::string name() const override { return inner_.name(); }
  void start_sum(float* gradients, size_t count) override;
  void finish_sums() override;
  void watch(const std::function<void()>& steps) override { inner_.watch(steps); }

  // Returns how many of the steps to take: a burst is traced whole or not at all.
  int64_t start_burst(int64_t steps, int64_t steps_left);

  // For the burst's step `i`. One that gets a timeline must run as it is, and not from a recording.
  Timeline* timeline_for(int64_t i);

  // Once the queued work has run.
  void end_burst(double seconds, double slowest);

  std::vector<RankTimes> gather_times() const;

 private:
  void write_trace() const;

  Replica replica_;
  Communicator& inner_;
  std::string trace_file_;
  bool queues_sums_;  // as a GPU does, so that the host's clock says nothing of them
  int64_t steps_ = 0;
  int64_t untraced_ = 2;  // steps to go before the trace; the first are slower
  int64_t to_trace_;
  bool tracing_ = false;
  std::optional<Timeline> trace_;
  std::optional<Timeline> sample_;
  int64_t until_sample_ = 16;  // steps
  double sampled_sums_ = 0;    // seconds a step
  double in_sums_ = 0;         // seconds of this burst
  RankTimes times_;
};

}  // namespace ddp
