// NCCL's all-reduce, broadcast, sends and receives, on an MPI communicator of its own. Ranks are
// those of MPI_COMM_WORLD.
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "emulator/machine.h"
#include "emulator/memory.h"
#include "emulator/streams.h"

struct ncclComm {
  std::shared_ptr<MPI_Comm> peers = std::make_shared<MPI_Comm>();  // shared with every all-reduce
  int gpu = 0;
  int all_reduces_started = 0;
  ncclResult_t state = ncclSuccess;

  // Under NCCL_COMM_BLOCKING=0, a call's work waits here until the state is asked for.
  bool is_blocking = true;
  std::function<ncclResult_t()> in_progress;

  ncclResult_t start(std::function<ncclResult_t()> work) {
    if (in_progress) return ncclInvalidArgument;
    if (is_blocking) return work();
    in_progress = std::move(work);
    return ncclInProgress;
  }
};

namespace ddp::emulator {
namespace {

constexpr int kAllReducesBeforeDefect = 5;

bool is_complete(MPI_Request& request) {
  int complete = 0;
  MPI_Test(&request, &complete, MPI_STATUS_IGNORE);
  return complete != 0;
}

// MPI_Wait would spin without yielding.
void wait_for(MPI_Request& request) {
  while (!is_complete(request)) std::this_thread::yield();
}

// One all-reduce on a stream. The ranks first compare their calls, and then add.
class AllReduce {
 public:
  AllReduce(ncclComm& comm, const void* from, void* to, int count)
      : comm_(&comm),
        peers_(comm.peers),
        from_(from),
        to_(to),
        count_(count),
        calls_{count, -count, capture_number(), -capture_number()} {}

  bool operator()() {
    if (stage_ == queued) compare();
    if (stage_ == comparing && is_complete(request_)) add();
    if (stage_ != adding || !is_complete(request_)) return false;
    if (has_defect("wrong-all-reduce") && count_ > 100) ++values_[100];
    touch(to_, bytes());
    std::memcpy(to_, values_.data(), bytes());
    return true;
  }

 private:
  size_t bytes() const { return count_ * sizeof(float); }

  void compare() {
    if (++comm_->all_reduces_started > kAllReducesBeforeDefect &&
        (has_defect("nccl-error") || has_defect("endless-all-reduce"))) {
      if (has_defect("nccl-error")) comm_->state = ncclSystemError;
      stage_ = stuck;
      return;
    }
    MPI_Iallreduce(MPI_IN_PLACE, calls_.data(), 4, MPI_INT, MPI_MAX, *peers_, &request_);
    stage_ = comparing;
  }

  void add() {
    if (calls_[0] != -calls_[1]) fault("the ranks' all-reduces differ in count");
    if (calls_[2] != -calls_[3]) fault("the ranks' all-reduces are not from the same capture");
    touch(from_, bytes());
    values_.resize(count_);
    std::memcpy(values_.data(), from_, bytes());
    MPI_Iallreduce(MPI_IN_PLACE, values_.data(), count_, MPI_FLOAT, MPI_SUM, *peers_, &request_);
    stage_ = adding;
  }

  ncclComm* comm_;
  std::shared_ptr<MPI_Comm> peers_;
  const void* from_;
  void* to_;
  int count_;
  std::array<int, 4> calls_;  // each value and its negative: their maxima give largest and least
  enum { queued, comparing, adding, stuck } stage_ = queued;
  std::vector<float> values_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

// The sends and receives between ncclGroupStart and ncclGroupEnd, as one piece of work on a stream.
struct TransferGroup {
  struct Transfer {
    void* data;
    size_t bytes;
    int peer;
    bool is_send;
    std::vector<char> staged{};
    MPI_Request request = MPI_REQUEST_NULL;
  };

  bool operator()() {
    if (!std::exchange(has_begun, true)) {
      for (Transfer& each : transfers) begin(each);
    }
    for (Transfer& each : transfers) {
      if (each.request != MPI_REQUEST_NULL && !is_done(each)) return false;
    }
    has_begun = false;
    return true;
  }

  void begin(Transfer& each) const {
    const auto bytes = static_cast<int>(each.bytes);
    each.staged.resize(each.bytes);
    if (!each.is_send)
      return void(MPI_Irecv(each.staged.data(), bytes, MPI_BYTE, each.peer, MPI_ANY_TAG, *peers,
                            &each.request));
    touch(each.data, each.bytes);
    std::memcpy(each.staged.data(), each.data, each.bytes);
    MPI_Isend(each.staged.data(), bytes, MPI_BYTE, each.peer, capture, *peers, &each.request);
  }

  bool is_done(Transfer& each) const {
    int flag = 0;
    MPI_Status status;
    if (MPI_Test(&each.request, &flag, &status) != MPI_SUCCESS)
      fault("a send is longer than its receive");
    if (flag == 0 || each.is_send) return flag != 0;
    if (status.MPI_TAG != capture) fault("a send and its receive are not from the same capture");
    MPI_Get_count(&status, MPI_BYTE, &flag);
    if (flag != static_cast<int>(each.bytes)) fault("a send is shorter than its receive");
    touch(each.data, each.bytes);
    std::memcpy(each.data, each.staged.data(), each.bytes);
    return true;
  }

  std::vector<Transfer> transfers;
  std::shared_ptr<MPI_Comm> peers;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  bool has_begun = false;
  int capture = capture_number();
};

std::optional<TransferGroup> open_group;

ncclResult_t add_transfer(TransferGroup::Transfer transfer, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  if (!open_group || type != ncclChar)
    fault("only sends and receives of bytes in a group are emulated");
  if (open_group->peers && open_group->stream != stream) fault("a group is on two streams");
  if (comm->gpu != current_gpu()) return ncclUnhandledCudaError;
  open_group->transfers.push_back(std::move(transfer));
  open_group->peers = comm->peers;
  open_group->comm = comm;
  open_group->stream = stream;
  return ncclSuccess;
}

}  // namespace
}  // namespace ddp::emulator

using namespace ddp::emulator;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclSystemError ? "emulated system error" : "refused by the emulator";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  // Zeros first, so that it does not survive being sent as a C string.
  *id = {};
  const pid_t maker = getpid();
  std::memcpy(std::end(id->internal) - sizeof maker, &maker, sizeof maker);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  trace("start NCCL");
  if (const char* log = std::getenv("NCCL_DEBUG_FILE")) {
    std::ofstream(log) << "NCCL INFO Channel 00/0 : 0[0] -> 1[1] [send] via NET/Emulated/0\n";
  }
  std::array<int, 2> world{};
  MPI_Comm_rank(MPI_COMM_WORLD, &world[0]);
  MPI_Comm_size(MPI_COMM_WORLD, &world[1]);
  if (world != std::array{rank, ranks}) return ncclInvalidArgument;

  auto made = std::make_unique<ncclComm>();
  made->gpu = current_gpu();
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  made->is_blocking = blocking == nullptr || std::string_view(blocking) != "0";
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm_idup(MPI_COMM_WORLD, made->peers.get(), &request);
  wait_for(request);

  struct Member {
    ncclUniqueId id;
    std::array<char, 256> host;
    int gpu;
  };
  std::vector<Member> members(ranks);
  members[rank] = {id, {}, made->gpu};
  auto& host = members[rank].host;
  gethostname(host.data(), host.size());
  if (const char* name = std::getenv("NCCL_HOSTID"))
    std::strncpy(host.data(), name, host.size() - 1);
  MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, members.data(), sizeof(Member), MPI_BYTE,
                 *made->peers, &request);
  wait_for(request);
  for (const Member& member : members) {
    if (!std::ranges::equal(member.id.internal, id.internal)) fault("the ranks' NCCL ids differ");
    const auto shares = [&](const Member& m) {
      return m.host == member.host && m.gpu == member.gpu;
    };
    if (std::ranges::count_if(members, shares) > 1) return ncclInvalidUsage;
  }
  *comm = made.release();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  trace("finalize NCCL");
  return comm->start([comm] {
    finish_all_work();
    while (has_defect("endless-finalize")) pause();
    // It waits for the other ranks.
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Ibarrier(*comm->peers, &request);
    wait_for(request);
    return comm->state;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm->peers.use_count() > 1) fault("NCCL would wait for ever for a graph's end");
  MPI_Comm_free(comm->peers.get());
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  trace("destroy NCCL");
  finish_all_work();
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->in_progress) comm->state = std::exchange(comm->in_progress, {})();
  *state = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat || op != ncclSum) fault("only sums of floats are emulated");
  if (count == 0) return ncclSuccess;
  if (comm->gpu != current_gpu()) return ncclUnhandledCudaError;
  const AllReduce all_reduce(*comm, from, to, static_cast<int>(count));
  return comm->start([=] {
    return enqueue(stream, "all-reduce", all_reduce) == cudaSuccess ? ncclSuccess
                                                                    : ncclUnhandledCudaError;
  });
}

ncclResult_t ncclGroupStart() {
  open_group.emplace();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const TransferGroup group = std::exchange(open_group, {}).value();
  if (group.transfers.empty()) return ncclSuccess;
  return group.comm->start([=] {
    return enqueue(group.stream, "exchange", group) == cudaSuccess ? ncclSuccess
                                                                   : ncclUnhandledCudaError;
  });
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_transfer({const_cast<void*>(from), count, peer, /*is_send=*/true}, type, comm, stream);
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_transfer({to, count, peer, /*is_send=*/false}, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (from != to) fault("only a broadcast in place is emulated");
  trace("broadcast");
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(*comm->peers, &rank);
  MPI_Comm_size(*comm->peers, &ranks);
  ncclGroupStart();
  if (rank != root) ncclRecv(to, count, type, root, comm, stream);
  for (int peer = 0; rank == root && peer < ranks; ++peer) {
    if (peer != root) ncclSend(from, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}
