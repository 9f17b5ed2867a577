#pragma once

#include <mpi.h>

#include <functional>
#include <optional>
#include <span>

#include "dist/meeting.h"
#include "dist/peers.h"
#include "dist/pmi_server.h"
#include "util/error.h"

namespace ddp {

// An error that every rank throws at the same point, so that all can leave in good order.
struct SharedError : Error {
  explicit SharedError(const Error& error) : Error(error) {}
};

// All the ranks of a job, joined by MPI. Every rank makes the same calls in the same order, and no
// call waits longer than the time-out. A lone process never starts MPI.
class World final : public Peers {
 public:
  // Reports and ends the process. A rank that is stuck inside MPI has no other way out.
  using GiveUp = std::function<void(const std::string&)>;

  World(const Launch& launch, MeetingOptions options, GiveUp give_up);

  // Leaves in good order. A rank that fails alone must not call this: its peers will not.
  void finish();

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  bool is_root() const { return rank_ == 0; }

  // In place, on every rank.
  void sum(std::span<float> values);
  void sum(std::span<double> values);
  double max(double value);
  void broadcast(std::string& bytes) override;

  // Every rank's text, by rank.
  std::vector<std::string> gather(const std::string& text);

  // Runs `work`, which makes no call to the world. If it throws on any rank, all throw SharedError.
  void together(const std::function<void()>& work);

  // The same for work that may outlast the time-out, and is sure to end by itself.
  void together_patiently(const std::function<void()>& work);

  // Each rank's zeroed block of memory that all can reach, until finish(). Empty unless there are
  // several ranks, all on one node.
  std::vector<std::byte*> share_memory(size_t bytes_per_rank);

  void wait_until(const std::function<bool()>& done, const char* what) override;
  void guarded(const char* what, const std::function<void()>& blocking_call) override;

 private:
  void meet(const Launch& launch);
  void all_reduce(void* values, size_t count, MPI_Datatype type, MPI_Op op);
  void wait(MPI_Request& request, const char* what);
  std::string timed_out(const char* what) const;

  MeetingOptions options_;
  GiveUp give_up_;
  int rank_ = 0;
  int size_ = 1;
  bool uses_mpi_ = false;
  std::optional<PmiServer> server_;
  int server_socket_ = -1;  // MPICH owns it
  std::vector<MPI_Win> windows_;
};

}  // namespace ddp
