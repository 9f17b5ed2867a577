#include "cuda/runtime.h"

#include "engine/core/error.h"

namespace ddp::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  const std::string what = fmt::format("CUDA failed while {}: {} (error {}).", doing,
                                       cudaGetErrorString(status), static_cast<int>(status));
  // The errors that a running kernel causes have these numbers.
  if (status >= cudaErrorIllegalAddress && status <= cudaErrorLaunchFailure &&
      status != cudaErrorLaunchOutOfResources)
    throw failure("{}", what).with(advice::kAfterKernelFault);
  throw failure("{} Check the GPU with nvidia-smi.", what);
}

cudaDeviceProp properties_of(int ordinal) {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, ordinal), "asking about a GPU");
  return gpu;
}

static std::pair<size_t, size_t> free_and_total_memory() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for free memory");
  return {free, total};
}

size_t free_memory() { return free_and_total_memory().first; }
size_t total_memory() { return free_and_total_memory().second; }

std::shared_ptr<void> reserve(size_t bytes, Advice fix) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    throw failure("out of GPU memory: {:.1f} MB more are needed, and {:.1f} of {:.1f} are free.",
                  bytes / 1e6, free / 1e6, total / 1e6)
        .with(fix);
  }
  check(status, "allocating");
  return {memory, Release<cudaFree>()};
}

std::shared_ptr<void> reserve_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "pinning the host's memory");
  return {memory, Release<cudaFreeHost>()};
}

Stream::Stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  stream_.reset(stream);
  cudaEvent_t marker = nullptr;
  check(cudaEventCreateWithFlags(&marker, cudaEventDisableTiming), "making an event");
  marker_.reset(marker);
}

void Stream::follow(const Stream& other) {
  check(cudaEventRecord(marker_.get(), other.get()), "recording an event");
  check(cudaStreamWaitEvent(get(), marker_.get(), 0), "ordering two streams");
}

void Stream::zero(void* memory, size_t bytes) const {
  check(cudaMemsetAsync(memory, 0, bytes, get()), "clearing memory");
}

Stamp Stream::stamp(Timeline& timeline) const {
  cudaEvent_t made = nullptr;
  check(cudaEventCreateWithFlags(&made, cudaEventDefault), "making an event");
  const std::shared_ptr<CUevent_st> event(made, Release<cudaEventDestroy>());
  check(cudaEventRecord(made, get()), "recording an event");
  if (!timeline.device_origin) timeline.device_origin = event;
  return [event, origin = timeline.device_origin] {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, static_cast<cudaEvent_t>(origin.get()), event.get()),
          "reading an event's time");
    return milliseconds / 1e3;
  };
}

bool Stream::idle() const {
  const cudaError_t status = cudaStreamQuery(get());
  if (status == cudaErrorNotReady) {
    cudaGetLastError();  // no failure, so the next launch's check must not find it
    return false;
  }
  check(status, "running queued work");
  return true;
}

Graph Stream::capture(const std::function<void()>& work) {
  // NCCL's own threads make calls that the global mode would forbid.
  check(cudaStreamBeginCapture(get(), cudaStreamCaptureModeThreadLocal), "starting a capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    cudaStreamEndCapture(get(), &graph);
    throw;
  }
  check(cudaStreamEndCapture(get(), &graph), "capturing a step");
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);

  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiateWithFlags(&ready, graph, 0), "preparing a step's graph");
  return Graph(ready);
}

bool Stream::is_capturing() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(get(), &status), "asking about a capture");
  return status != cudaStreamCaptureStatusNone;
}

void Stream::replay(const Graph& graph) const {
  check(cudaGraphLaunch(graph.get(), get()), "replaying a step");
}

}  // namespace ddp::cuda
