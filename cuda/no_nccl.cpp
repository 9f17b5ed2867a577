// Takes the place of nccl_communicator.cpp where the build finds no nccl.h.
#include "cuda/nccl_communicator.h"
#include "engine/core/error.h"

namespace ddp::cuda {

std::string require_nccl() {
  throw failure(
      "this build has no NCCL, which several GPUs need. Install it or set NCCL_HOME, and run make "
      "again.");
}

std::unique_ptr<NcclCommunicator> make_nccl_communicator(Peers& /*peers*/, Stream& /*compute*/,
                                                         const std::shared_ptr<float>& /*spare*/) {
  require_nccl();
  return nullptr;
}

}  // namespace ddp::cuda
