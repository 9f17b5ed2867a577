#include "emulator/streams.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "emulator/machine.h"
#include "emulator/memory.h"

namespace ddp::emulator {

struct Task;
using Tasks = std::vector<std::shared_ptr<Task>>;

struct Task {
  std::string_view kind;
  Work work;  // empty once it is done
  Tasks after;
};

}  // namespace ddp::emulator

using namespace ddp::emulator;

struct CUstream_st {
  int gpu = 0;
  Tasks last;  // what the next task runs after
};

struct CUevent_st {
  int gpu = 0;
  Tasks last;
  int capture = 0;  // the number of the one in which it was recorded
  std::shared_ptr<double>
      time{};  // in milliseconds; null without timing, and NaN until it is reached
};

struct CUgraph_st {
  Tasks tasks;  // each later than those it runs after
};

struct CUgraphExec_st : CUgraph_st {};

namespace ddp::emulator {
namespace {

struct Capture {
  int number = 0;
  cudaStream_t origin = nullptr;
  std::map<cudaStream_t, Tasks> last;  // of the origin, and of the streams that have followed it
  CUgraph_st graph;
  bool spoiled = false;
};

thread_local std::unique_ptr<Capture> capture;
thread_local Tasks queued;

// Stream 0 is like any other, since all others are non-blocking.
CUstream_st& stream_or_zero(cudaStream_t stream) {
  thread_local CUstream_st zero;
  zero.gpu = current_gpu();
  return stream != nullptr ? *stream : zero;
}

bool is_captured(cudaStream_t stream) { return capture && capture->last.contains(stream); }

Tasks& last_of(cudaStream_t stream) {
  return is_captured(stream) ? capture->last[stream] : stream_or_zero(stream).last;
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than the queue is long
bool try_to_finish(const Tasks& tasks) {
  const auto turn = take_turn();
  for (const auto& task : tasks) {
    if (!task->work) continue;
    if (!try_to_finish(task->after) || !task->work()) return false;
    *task = {};
  }
  return true;
}

void finish(const Tasks& tasks) {
  while (!try_to_finish(tasks)) std::this_thread::yield();
  lock_memory();
  std::erase_if(queued, [](const auto& task) { return !task->work; });
}

std::shared_ptr<Task> add_task(Tasks& list, Task task) {
  // Once only. If each poll drew anew, other work would always overtake a waiting all-reduce.
  std::ranges::shuffle(task.after, chance());
  return list.emplace_back(std::make_shared<Task>(std::move(task)));
}

// Once the queue is full, a launch blocks.
void make_room() {
  if (queued.size() > 1000) finish(queued);
}

// The same tasks in the same order among themselves, and all after `start`.
Tasks copy_of(const Tasks& tasks, const Tasks& start) {
  Tasks copies;
  for (const auto& task : tasks) {
    Task copy{task->kind, task->work, start};
    for (const auto& earlier : task->after) {
      copy.after.push_back(copies[std::ranges::find(tasks, earlier) - tasks.begin()]);
    }
    add_task(copies, std::move(copy));
  }
  return copies;
}

void collect(const Tasks& tasks, std::set<Task*>& all) {  // NOLINT(misc-no-recursion)
  for (const auto& task : tasks) {
    if (all.insert(task.get()).second) collect(task->after, all);
  }
}

}  // namespace

cudaError_t enqueue(cudaStream_t stream, std::string_view kind, Work work) {
  if (stream_or_zero(stream).gpu != current_gpu()) return cudaErrorInvalidResourceHandle;
  if (!is_captured(stream)) {
    trace(kind);
    make_room();
  } else if (capture->spoiled) {
    return cudaErrorStreamCaptureInvalidated;
  }
  Tasks& last = last_of(stream);
  last = {
      add_task(is_captured(stream) ? capture->graph.tasks : queued, {kind, std::move(work), last})};
  return cudaSuccess;
}

void finish_all_work() { finish(queued); }

bool capturing() { return capture != nullptr; }

int capture_number() { return capture ? capture->number : 0; }

cudaError_t spoil_capture(cudaError_t error) {
  capture->spoiled = true;
  return error;
}

}  // namespace ddp::emulator

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  if (flags != cudaStreamNonBlocking) fault("only non-blocking streams are emulated");
  *stream = new CUstream_st{current_gpu(), {}};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  trace("wait");
  if (is_captured(stream)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  finish(last_of(stream));
  return sticky_error();
}

// The answer is from before the call's own progress, so one query is never enough.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (is_captured(stream)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  const bool busy = std::ranges::any_of(last_of(stream), [](auto& t) { return bool(t->work); });
  try_to_finish(last_of(stream));
  lock_memory();
  return busy ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current_gpu(), {}};
  if ((flags & cudaEventDisableTiming) == 0) (*event)->time = std::make_shared<double>(NAN);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->gpu != stream_or_zero(stream).gpu) return cudaErrorInvalidResourceHandle;
  if (event->time) {
    if (is_captured(stream)) fault("a captured event has no time");
    enqueue(stream, "stamp", [time = event->time] {
      const auto now = std::chrono::steady_clock::now().time_since_epoch();
      *time = std::chrono::duration<double, std::milli>(now).count();
      return true;
    });
  }
  event->last = last_of(stream);
  event->capture = is_captured(stream) ? capture->number : 0;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  *milliseconds = static_cast<float>(*end->time - *start->time);
  return std::isnan(*milliseconds) ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (event->capture != 0) {
    if (!capture || capture->number != event->capture) return cudaErrorCapturedEvent;
    if (stream == nullptr) return spoil_capture(cudaErrorStreamCaptureImplicit);
    capture->last.try_emplace(stream);
  } else if (is_captured(stream)) {
    return spoil_capture(cudaErrorStreamCaptureIsolation);
  }
  Tasks& last = last_of(stream);
  last.insert(last.end(), event->last.begin(), event->last.end());
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  static int captures = 0;
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  if (capture) return cudaErrorIllegalState;
  capture = std::make_unique<Capture>(Capture{++captures, stream, {{stream, {}}}, {}});
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  if (!is_captured(stream)) return cudaErrorIllegalState;
  if (stream != capture->origin) return spoil_capture(cudaErrorStreamCaptureUnmatched);
  const std::unique_ptr<Capture> ended = std::move(capture);
  if (ended->spoiled) return cudaErrorStreamCaptureInvalidated;
  std::set<Task*> joined;
  collect(ended->last[stream], joined);
  if (joined.size() != ended->graph.tasks.size()) return cudaErrorStreamCaptureUnjoined;
  *graph = new CUgraph_st{copy_of(ended->graph.tasks, {})};
  // Events still point to these, and must not keep a communicator in use.
  for (const auto& task : ended->graph.tasks) *task = {};
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  const auto count = [&](auto kind) { return std::ranges::count(graph->tasks, kind, &Task::kind); };
  trace(fmt::format("graph: {} launches, {} all-reduces", count("launch"), count("all-reduce")));
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  trace("replay");
  if (is_captured(stream)) return spoil_capture(cudaErrorStreamCaptureUnsupported);
  make_room();
  Tasks& last = last_of(stream);
  const Tasks tasks = copy_of(executable->tasks, last);
  queued.insert(queued.end(), tasks.begin(), tasks.end());
  last = {add_task(queued, {"end of graph", [] { return true; }, tasks})};
  return cudaSuccess;
}
