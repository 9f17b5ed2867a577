// Gradients are all-reduced on a stream of their own, so that backward goes on meanwhile:
//
//   compute:     backward 3 | backward 2 | backward 1 |          | update
//   all-reduce:             | bucket A   |            | bucket B |
#include "cuda/nccl_communicator.h"

#include <nccl.h>

#include <cstdlib>
#include <cstring>

#include "cuda/libraries.h"
#include "engine/core/error.h"

namespace ddp::cuda {
namespace {

void check(ncclResult_t status, const char* doing) {
  if (status == ncclSuccess) return;
  throw failure(
      "NCCL failed while {}: {}. NCCL_DEBUG=WARN shows why. {}", doing, ncclGetErrorString(status),
      status == ncclUnhandledCudaError
          ? "If SLURM binds each task to its GPU, as --gpus-per-task does, use "
            "--gpus-per-node or add --gpu-bind=none."
          : "Usual causes are a lost rank, a wrong NCCL_SOCKET_IFNAME, a container's small "
            "/dev/shm, or ranks on MIG slices of one card.");
}

class Nccl final : public NcclCommunicator {
 public:
  Nccl(Peers& peers, Stream& compute, float* spare) : peers_(peers), compute_(compute) {
    // With 0, as clusters set it for PyTorch, a call would return before its work is on the stream.
    // The variable beats ncclConfig_t and nccl.conf, so only it can ask for blocking calls.
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    ncclUniqueId id{};
    if (peers.rank() == 0) check(ncclGetUniqueId(&id), "making its id");
    std::string bytes(id.internal, sizeof id.internal);
    peers.broadcast(bytes);
    std::memcpy(id.internal, bytes.data(), sizeof id.internal);

    // NCCL connects at the first all-reduce. A fault in that belongs to start-up, not to a step.
    peers.guarded("starting NCCL", [&] {
      check(ncclCommInitRank(&comm_, peers.size(), id, peers.rank()), "starting");
      start_all_reduce(spare, 1);
      finish_all_reduces();
      drain();
    });
  }

  // On a blocking communicator, ncclCommFinalize returns once all is flushed.
  void shut_down() override {
    const ncclResult_t status = ncclCommFinalize(comm_);
    if (status != ncclSuccess) ncclCommAbort(comm_);
    check(status == ncclSuccess ? ncclCommDestroy(comm_) : status, "shutting down");
  }

  std::string name() const override { return "NCCL"; }

  void start_all_reduce(float* gradients, size_t count) override {
    stream_.follow(compute_);
    const auto all_reduce = [&] {
      check(ncclAllReduce(gradients, gradients, count, ncclFloat, ncclSum, comm_, stream_.get()),
            "queueing an all-reduce");
    };
    traced(all_reduce, [this](Timeline& timeline) { return stream_.stamp(timeline); });
  }

  void finish_all_reduces() override { compute_.follow(stream_); }

  // Within a group, NCCL starts all at once. One by one, each send would wait for its receive.
  void exchange(const PeerPieces& sent, const PeerPieces& received) override {
    stream_.follow(compute_);
    const auto queue = [&](auto call, const PeerPieces& pieces, int peer) {
      if (peer == peers_.rank() || pieces.size_of(peer) == 0) return;
      check(call(pieces.of(peer), pieces.size_of(peer), ncclChar, peer, comm_, stream_.get()),
            "queueing an exchange");
    };
    const auto all = [&] {
      check(ncclGroupStart(), "starting an exchange");
      for (int peer = 0; peer < peers_.size(); ++peer) {
        queue(ncclSend, sent, peer);
        queue(ncclRecv, received, peer);
      }
      check(ncclGroupEnd(), "starting an exchange");
    };
    traced(
        all, [this](Timeline& timeline) { return stream_.stamp(timeline); }, "exchange");
    compute_.follow(stream_);
  }

  void broadcast(int source, void* memory, size_t bytes) override {
    stream_.follow(compute_);
    peers_.guarded("NCCL's broadcast", [&] {
      check(ncclBroadcast(memory, memory, bytes, ncclChar, source, comm_, stream_.get()),
            "queueing a broadcast");
    });
    compute_.follow(stream_);
    drain();
  }

  // Behind an all-reduce that never ends the stream fills up, and then even a launch blocks.
  void watch(const std::function<void()>& steps) override { peers_.guarded(kWaitingFor, steps); }

  void drain() override {
    const auto done = [this] {
      ncclResult_t state = ncclSuccess;
      check(ncclCommGetAsyncError(comm_, &state), "reporting its state");
      check(state, "all-reducing the gradients");
      return compute_.idle();
    };
    peers_.wait_until(done, kWaitingFor);
  }

 private:
  static constexpr const char* kWaitingFor = "NCCL's all-reduce of the gradients";

  Peers& peers_;
  Stream& compute_;
  Stream stream_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::string require_nccl() {
  int version = 0;
  check(ncclGetVersion(&version), "loading");
  const std::string file = loaded_file(Library::nccl);
  if (version < NCCL_VERSION(2, 14, 0)) {
    throw failure("{} is older than NCCL 2.14. Put a newer one's folder first in LD_LIBRARY_PATH.",
                  file);
  }
  return fmt::format("NCCL {}.{}.{} from {}", version / 10000, version / 100 % 100, version % 100,
                     file);
}

std::unique_ptr<NcclCommunicator> make_nccl_communicator(Peers& peers, Stream& compute,
                                                         const std::shared_ptr<float>& spare) {
  return std::make_unique<Nccl>(peers, compute, spare.get());
}

}  // namespace ddp::cuda
