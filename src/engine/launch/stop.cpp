#include "engine/launch/stop.h"

#include <array>
#include <ctime>

namespace ddp {
namespace {

constexpr std::array<std::pair<int, const char*>, 4> kStopSignals{
    {{SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}}};

}  // namespace

sigset_t stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const auto& [signal, name] : kStopSignals) sigaddset(&signals, signal);
  return signals;
}

int pending_stop_signal() {
  sigset_t pending;
  sigpending(&pending);
  for (const auto& [signal, name] : kStopSignals) {
    if (sigismember(&pending, signal) == 1) return signal;
  }
  return 0;
}

std::string signal_name(int signal) {
  for (const auto& [number, name] : kStopSignals) {
    if (number == signal) return name;
  }
  return fmt::format("signal {}", signal);
}

bool EarlySignal::is_due() {
  if (pending_stop_signal() == 0) since_none_ = {};
  return since_none_.seconds() > kSignalPatience;
}

Error stopped_early() {
  return {Status::stopped, "stopped by a signal before training; there is nothing to save"};
}

TimeLimit::TimeLimit(double seconds, const Environment& environment) : seconds_(seconds) {
  // An end that has passed is an earlier job's, or has been put off.
  const int64_t end = integer_of(environment, "SLURM_JOB_END_TIME").value_or(0);
  const int64_t now = std::time(nullptr);
  if (end > now) seconds_ = std::min(seconds_, static_cast<double>(end - now));
}

bool TimeLimit::is_near(double work) const {
  const double margin = std::min(seconds_ / 10, 60.0);
  return spent_.seconds() + work + margin > seconds_;
}

}  // namespace ddp
