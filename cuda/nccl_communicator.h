#pragma once

#include "cuda/runtime.h"
#include "engine/dist/communicator.h"

namespace ddp::cuda {

class NcclCommunicator : public Communicator {
 public:
  // That rank's bytes, to all. It returns once they are there.
  virtual void broadcast(int source, void* memory, size_t bytes) = 0;

  // Waits until the compute stream is idle. Ends at NCCL's first error, or by the watchdog.
  virtual void drain() = 0;

  // On all ranks together, once no graph holds an all-reduce. A rank that fails alone must not call
  // it, since it would wait for the others. The end of its process frees everything.
  virtual void shut_down() = 0;
};

// Returns its version and file, or throws if it cannot be used.
std::string require_nccl();

// All ranks call it together. `spare` is a float in device memory.
std::unique_ptr<NcclCommunicator> make_nccl_communicator(Peers& peers, Stream& compute,
                                                         const std::shared_ptr<float>& spare);

}  // namespace ddp::cuda
