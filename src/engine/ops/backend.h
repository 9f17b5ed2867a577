// What a device must offer to train a model.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/core/timeline.h"
#include "engine/ops/op.h"

namespace ddp {

// Of an operation: its own arithmetic in the generic loops, or a backend's kernel for it.
enum class Form { plain, tuned };

// Backend memory that the host fills while operations run. A CPU's is the host's own.
struct Feed {
  virtual ~Feed() = default;

  // Starts to copy some bytes from `host` to `device`, beside the queue of operations.
  virtual void send(std::size_t /*first*/, std::size_t /*bytes*/) {}
  // Waits for those copies.
  virtual void finish() {}

  std::shared_ptr<uint8_t> host, device;
};

// Operations are queued, and only upload() and download() wait for them.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string device() const = 0;   // as --device names it
  virtual std::string details() const = 0;  // such as the instruction set

  // Of the factors and the results of matrix products: bf16 under mixed precision.
  virtual Tensor::Type product_type() const { return Tensor::f32; }

  // Returns which form it took.
  virtual Form run(const Op& op) = 0;

  // Once for each recorded list, before its tensors get memory: fuses what it has kernels for.
  virtual void rewrite(Ops& /*ops*/) {}

  // Zeroed, and aligned to 256 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  // Read-only host data as backend memory, without a copy where the device can read the host's.
  virtual std::shared_ptr<const void> place(std::shared_ptr<const void> host,
                                            std::size_t bytes) = 0;
  virtual void upload(void* to, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* from, std::size_t bytes) = 0;

  virtual std::unique_ptr<Feed> make_feed(std::size_t bytes) {
    auto feed = std::make_unique<Feed>();
    feed->host = feed->device = make<uint8_t>(bytes);
    return feed;
  }

  // Returns a function that queues the operations of `step` so many times, at less cost if it can.
  virtual std::function<void(int64_t)> record(std::function<void()> step) {
    return [step = std::move(step)](int64_t steps) {
      for (; steps > 0; --steps) step();
    };
  }

  // The time at which the operations queued so far are done. Not within a recording.
  virtual Stamp stamp(Timeline& timeline) { return timeline.now(); }

  // Names what the host does between the two, for the device's profiler.
  virtual void open_range(const char* /*name*/) {}
  virtual void close_range() {}

  template <class T>
  std::shared_ptr<T> make(std::size_t count = 1) {
    return std::static_pointer_cast<T>(allocate(count * sizeof(T)));
  }

  template <class T>
  T read(const T* from) {
    T value;
    download(&value, from, sizeof value);
    return value;
  }
};

}  // namespace ddp
