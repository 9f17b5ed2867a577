// The CUDA runtime's objects, with owners.
#pragma once

#include <cuda_runtime.h>

#include <exception>
#include <functional>
#include <memory>
#include <type_traits>

#include "engine/core/advice.h"
#include "engine/core/timeline.h"

namespace ddp::cuda {

// Throws, unless the call succeeded. `doing` continues "CUDA failed while".
void check(cudaError_t status, const char* doing);

cudaDeviceProp properties_of(int ordinal);

// Freeing waits for the GPU, which after an error may be stuck in a collective for good. So while
// an exception unwinds the stack, objects are left to the end of the process.
template <auto Destroy>
struct Release {
  template <class T>
  void operator()(T* object) const {
    if (std::uncaught_exceptions() == 0) Destroy(object);
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Destroy>>;

// Device memory, not cleared. `fix` ends the message where there is too little.
std::shared_ptr<void> reserve(size_t bytes, Advice fix);
std::shared_ptr<void> reserve_pinned(size_t bytes);  // on the host
size_t free_memory();
size_t total_memory();

using Graph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// A queue of work for the current GPU. It does not wait for stream 0, which nothing here uses.
class Stream {
 public:
  Stream();

  cudaStream_t get() const { return stream_.get(); }

  // What is queued here from now on starts after what `other` holds now. The host does not wait.
  void follow(const Stream& other);

  void zero(void* memory, size_t bytes) const;

  // The time at which what is queued here now is done.
  Stamp stamp(Timeline& timeline) const;

  // Whether all that was queued is done.
  bool idle() const;

  // Records what `work` queues here, and on streams that follow this one and are followed back,
  // without running it. A replay queues it all at once.
  Graph capture(const std::function<void()>& work);
  void replay(const Graph& graph) const;
  bool is_capturing() const;

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Owned<cudaEvent_t, cudaEventDestroy> marker_;
};

}  // namespace ddp::cuda
