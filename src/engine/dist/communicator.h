#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "engine/core/timeline.h"

namespace ddp {

class World;

// The part of World that cuda/ needs, free of MPI and C++20. `what` names a wait in messages.
class Peers {
 public:
  virtual ~Peers() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Rank 0's bytes, to all.
  virtual void broadcast(std::string& bytes) = 0;

  // Spins, and lets other ranks have the core if it takes more than a moment. The watchdog ends a
  // wait that is in vain.
  virtual void wait_until(const std::function<bool()>& done, const char* what) = 0;

  // The same for a call that cannot be polled.
  virtual void guarded(const char* what, const std::function<void()>& blocking_call) = 0;
};

// A piece of memory for each peer: `length` bytes from peer x `step` on, but none beyond `end`.
struct PeerPieces {
  void* data;
  size_t step;
  size_t length;
  size_t end = SIZE_MAX;

  char* of(int peer) const { return static_cast<char*>(data) + std::min(peer * step, end); }
  size_t size_of(int peer) const { return std::min(length, end - std::min(peer * step, end)); }
};

// All-reduces gradients, which lie in backend memory. All ranks end with the same bits.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual std::string name() const = 0;

  // Sums in place, after the operations queued so far. Later ones may run meanwhile.
  virtual void start_all_reduce(float* gradients, size_t count) = 0;

  // The size of a bucket, in floats. The last all-reduce overlaps with nothing, so a bucket should
  // be a small part of all the gradients.
  virtual size_t usual_bucket(size_t gradients) const {
    return std::clamp(gradients / 16, kLargestBucket / 25, kLargestBucket);
  }

  // Operations queued after this see the results.
  virtual void finish_all_reduces() {}

  // Sends each other rank its piece, and receives one from each, in order with the operations.
  // Only MPI's and NCCL's can, so a run that needs it is given one of those.
  virtual void exchange(const PeerPieces& /*sent*/, const PeerPieces& /*received*/) {
    throw std::logic_error(name() + " has no exchange");
  }

  // Returns a function that replaces the weights by the ranks' mean, and *loss by their sum; or
  // null, where that is no shortcut. It may move the weights, which must be followed by one
  // spare float.
  virtual std::function<void()> prepare_average(std::shared_ptr<float>& /*weights*/,
                                                size_t /*count*/, float* /*loss*/) {
    return nullptr;
  }

  // Runs `steps`. A communicator whose waits can happen anywhere in them tells the watchdog here.
  virtual void watch(const std::function<void()>& steps) { steps(); }

  // Each all-reduce then goes on that timeline, unless it is null.
  virtual void trace_into(Timeline* timeline) { timeline_ = timeline; }

 protected:
  static constexpr size_t kLargestBucket = (25 << 20) / sizeof(float);  // as in PyTorch

  // Runs `all_reduce` between two calls of stamp(timeline).
  template <class AllReduce, class Clock>
  void traced(const AllReduce& all_reduce, const Clock& stamp, const char* name = "all-reduce") {
    if (timeline_ == nullptr) return all_reduce();
    const Stamp begin = std::invoke(stamp, *timeline_);
    all_reduce();
    timeline_->add({name, Timeline::communication, begin, std::invoke(stamp, *timeline_)});
  }

 private:
  Timeline* timeline_ = nullptr;
};

// One plain MPI all-reduce.
std::unique_ptr<Communicator> make_mpi_communicator(World& world);

// Through shared memory where all ranks are on one node, and else the plain one.
std::unique_ptr<Communicator> make_fast_communicator(World& world);

// Runs the all-reduces of either of those on a thread, so that backward goes on meanwhile.
std::unique_ptr<Communicator> in_background(World& world, std::unique_ptr<Communicator> inner);

}  // namespace ddp
