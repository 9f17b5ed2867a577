#pragma once

#include <functional>
#include <optional>
#include <span>

#include "engine/dist/communicator.h"
#include "engine/launch/watchdog.h"

namespace ddp {

// An error that every rank throws at the same point, so that all can shut down together.
struct SharedError : Error {
  explicit SharedError(const Error& error) : Error(error) {}
};

// All the ranks of a job, joined by MPI. Every rank makes the same calls in the same order, and a
// watchdog ends the process if one waits in vain. A lone process starts neither.
class World final : public Peers {
 public:
  World(const Launch& launch, RendezvousOptions options, Watchdog::Leave leave);

  // Shuts down together with the other ranks, also after a SharedError. The process is to exit with
  // `status`.
  void finish(Status status);

  // Has finish() shut `library` down first. The job's work is saved by then, so if that fails or
  // hangs, the job ends with a warning and its own status.
  void at_finish(const char* library, std::function<void()> shut_down);

  // Ends the whole job for an error that the other ranks know nothing of, with no collective call.
  // Returns only where there are none. The message must be final.
  void fail(const Error& error);

  // From now on the caller answers a stop signal. Until then, one ends the job without saving.
  void defer_signals();

  // The program's. The world applies it to the errors that it shares or prints.
  const Wording& wording() const { return options_.wording; }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool is_root() const { return rank_ == 0; }

  // Sums in place, on every rank.
  void all_reduce(std::span<float> values);
  void all_reduce(std::span<double> values);
  double max(double value);
  void barrier() { max(0); }
  void broadcast(std::string& bytes) override { broadcast_from(0, bytes); }
  void broadcast_from(int source, std::string& bytes);
  void broadcast_in_place(int source, std::span<char> bytes);  // of one size on all ranks

  // Every rank's number, by rank.
  std::vector<double> gather(double value);

  // As Communicator::exchange(), in the host's memory.
  void exchange(const PeerPieces& sent, const PeerPieces& received);

  // Between two ranks alone.
  void send(std::span<const float> values, int to);
  void receive(std::span<float> values, int from);

  // Every rank's text, by rank.
  std::vector<std::string> gather(const std::string& text);

  // Runs `work`, which makes no call to the world. If it throws on any rank, all throw SharedError.
  void together(const std::function<void()>& work);

  // The same for work that only rank 0 does.
  void on_root(const std::function<void()>& work);

  // The same for long work, during which the other ranks should not spin.
  void together_patiently(const std::function<void()>& work);

  // A wait then sleeps between its polls, and does not spin.
  void nap_while_waiting(bool nap) { naps_.store(nap, std::memory_order_relaxed); }

  void wait_until(const std::function<bool()>& done, const char* what) override;
  void guarded(const char* what, const std::function<void()>& blocking_call) override;

 private:
  void start_mpi();  // whose calls from then on return their errors
  void shut_library_down(Status status);
  void watch_for_signal();
  void start_heartbeats(Rendezvous rendezvous);
  void prepare_transports(const std::string& address, const Launch& launch) const;
  void require_launchers_size(const Launch& launch);
  void rendezvous_for_mpi(const Launch& launch);
  void rendezvous_through_mpi();

  RendezvousOptions options_;
  Watchdog::Leave leave_;
  const char* library_ = nullptr;
  std::function<void()> shut_down_;
  int rank_ = 0;
  int size_ = 1;
  std::atomic<bool> naps_ = false;
  std::optional<Watchdog> watchdog_;  // wherever MPI is used
  std::optional<Sentinel> sentinel_;  // wherever there are heartbeats
  std::jthread signal_watch_;         // in a lone process
};

}  // namespace ddp
