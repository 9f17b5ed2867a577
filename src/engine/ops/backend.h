// What a device must offer to train a model.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/core/timeline.h"
#include "engine/ops/op_list.h"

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

// A tuned kernel that a rank cannot use. Without a reason, the device is just too old for it.
struct KernelFault {
  std::string kernel, reason;
};

// Copies bytes from backend memory to the host's.
using Downloader = std::function<void(void* host, const void* from, std::size_t bytes)>;

// Operations are queued, and only upload() and download() wait for them.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string device() const = 0;   // "cpu" or "cuda"
  virtual std::string details() const = 0;  // such as the instruction set

  virtual bool has_tensor_cores() const { return false; }  // for bf16

  // The elements from one row to the next, in a tensor of so many columns that takes padding.
  virtual int row_stride(int cols) const = 0;

  // Its steps are recorded for fixed sizes, so a packed micro-batch's rows are rounded up to this.
  virtual int row_multiple() const { return 1; }

  // What the activations of an evaluation may take, where larger batches are faster.
  virtual std::size_t evaluation_bytes() const { return 0; }

  // What it has kernels for, where that decides how layers are recorded.
  virtual bool has_chains() const { return false; }
  virtual AttentionForm attention_form(const Tensor& /*y*/, int /*heads*/) const {
    return AttentionForm::head_by_head;
  }

  // Once for each recorded list, before its tensors get memory. It places the casts of mixed
  // precision, and fuses what it has kernels for.
  virtual void rewrite(OpList& /*list*/) {}

  // The same for a whole step, with its collectives and its update. It may add no activation.
  virtual void rewrite_step(OpList& /*step*/) {}

  // For each step's list as it will run, whether it was rewritten or not.
  virtual void prepare_step(const OpList& /*step*/) {}

  // Tries the kernels that the latest lists rely on, each beside the host's plain loops, until one
  // fails.
  virtual std::optional<KernelFault> prove_kernels(Backend& /*host*/) { return {}; }
  // Later lists do without it.
  virtual void avoid_kernel(const std::string& /*kernel*/) {}

  virtual Form form_of(const Op& op) const = 0;
  virtual void run(const Op& op) = 0;

  // Runs an operation of a list on that micro-batch.
  void replay(Op op, const MicroBatch& batch) {
    locate(op, batch);
    run(op);
  }

  // Zeroed, and aligned to 256 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  // Read-only host data as backend memory, without a copy where the device can read the host's.
  virtual std::shared_ptr<const void> place(std::shared_ptr<const void> host,
                                            std::size_t bytes) = 0;
  virtual void upload(void* to, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* from, std::size_t bytes) = 0;

  Downloader downloader() {
    return [this](void* host, const void* from, std::size_t bytes) { download(host, from, bytes); };
  }

  // The host's memory, of the kind that downloads are fastest into.
  virtual std::shared_ptr<void> allocate_on_host(std::size_t bytes) { return allocate(bytes); }

  // Gives all ranks the source's bytes, if the devices have a link of their own.
  virtual bool broadcast(int /*source*/, void* /*memory*/, std::size_t /*bytes*/) { return false; }

  // A backend on the same memory, whose queue runs beside this one's. Null if the device has no
  // second queue, or no room to spare for so many bytes.
  virtual std::unique_ptr<Backend> make_second_queue(std::size_t /*bytes*/) { return nullptr; }
  // A thread other than the one that made the backend calls this first.
  virtual void attach_thread() {}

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
