#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <thread>
#include <vector>

#include "dist/socket.h"

namespace ddp {

// What mpiexec is to MPICH: a key-value store with a barrier, through which ranks learn each
// other's addresses. It speaks PMI-1, on a thread of the serving rank.
class PmiServer {
 public:
  // `on_lost` is called, on that thread, with a rank that leaves without finalizing.
  PmiServer(std::vector<Descriptor> ranks, int own_rank, std::string job,
            std::function<void(int)> on_lost);

  // The serving rank's own connection.
  Descriptor take_own_socket() { return std::move(own_socket_); }

  // After MPI_Finalize: waits until the other ranks have finalized too.
  void finish();

 private:
  void serve(const std::stop_token& stop);
  void answer(int rank, const std::string& request);

  std::vector<LineSocket> ranks_;  // a rank's socket is closed once it has finalized
  int own_rank_;
  std::string job_;
  std::function<void(int)> on_lost_;
  Descriptor own_socket_;
  std::map<std::string, std::string> store_;
  size_t in_barrier_ = 0;
  std::atomic<bool> finishing_ = false;
  std::jthread thread_;
};

}  // namespace ddp
