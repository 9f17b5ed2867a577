#pragma once

#include <atomic>
#include <functional>

#include "engine/core/error.h"
#include "engine/launch/heartbeat_monitor.h"

namespace ddp {

// Keeps a rank from hanging. On a thread and a connection of its own, it tells the heartbeat
// monitor whether the rank works or waits, and ends the process when that says so, or is gone.
class Watchdog {
 public:
  // Ends the process at once. A rank that is stuck inside MPI or NCCL has no other way out.
  using Leave = std::function<void(Status)>;

  Watchdog(Rendezvous rendezvous, int rank, double timeout, Leave leave, Wording wording = {});
  ~Watchdog();

  // A rendezvous of one, for use until the ranks are connected.
  static Rendezvous lone_rendezvous(int rank);

  // While one lives, the rank waits for others. `what` names the wait in messages.
  class Wait {
   public:
    Wait(Watchdog& watchdog, const char* what);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait() { watchdog_.wait_.store(outer_, std::memory_order_relaxed); }

   private:
    Watchdog& watchdog_;
    const char* outer_;
  };

  // For MPICH, which then owns it. Its requests go to the monitor's PMI server.
  int take_pmi_socket() { return mpich_socket_.release(); }

  // Null but on the rank that hosted the rendezvous.
  const HeartbeatMonitor* monitor() const { return monitor_ ? &*monitor_ : nullptr; }

  bool is_leaving() const { return leaving_.load(std::memory_order_relaxed); }

  // Ends the job for an error of this rank alone. Of several at once, one is printed.
  void fail(const Error& error);

  // From now on the main thread answers a stop signal. Until then, one ends the job from here.
  void defer_signals() { defers_signals_ = true; }

  // While it is off, the watchdog ends nothing: the caller has a timer of its own.
  void switch_on(bool on) { is_on_ = on; }

  // Returns once all ranks have called it.
  void finish();

 private:
  void run(const std::stop_token& stop);
  void handle(const std::string& line);
  void leave(Status status, const std::string& line);
  void leave(const Error& error);

  Rendezvous rendezvous_;
  LineSocket& monitor_socket_ = rendezvous_.to_server.socket;
  int rank_;
  double timeout_;
  Leave leave_;
  Wording wording_;
  LineSocket pmi_;
  PmiCache pmi_cache_;
  Descriptor mpich_socket_;
  std::atomic<const char*> wait_ = nullptr;
  std::atomic<uint64_t> waits_begun_ = 0;
  std::atomic<const Error*> own_error_ = nullptr;
  std::atomic<bool> is_on_ = true;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> defers_signals_ = false;
  std::optional<HeartbeatMonitor> monitor_;
  std::jthread thread_;
};

// A rank that is frozen cannot end itself, and srun would hold the job's nodes for it. So a child
// process sleeps on the rank's heartbeat connections, and kills the rank if that outlives a peer's
// hang-up. A job that is suspended as a whole hangs up nothing.
class Sentinel {
 public:
  explicit Sentinel(const Rendezvous& rendezvous);
  Sentinel(const Sentinel&) = delete;
  Sentinel& operator=(const Sentinel&) = delete;
  ~Sentinel();

 private:
  pid_t child_;
};

}  // namespace ddp
