#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/core/stopwatch.h"

namespace ddp {

// Seconds since a timeline began. On a GPU it is known only once the queued work has run.
using Stamp = std::function<double()>;

// What a rank did when, in the few steps that are traced.
class Timeline {
 public:
  enum Lane { compute, communication };
  struct Span {
    const char* name;
    Lane lane;
    Stamp begin;
    Stamp end;
    const char* parameter = nullptr;  // the last one whose gradient the span finishes
  };

  Stamp now() const {
    return [seconds = clock_.seconds()] { return seconds; };
  }

  // From any thread.
  void add(Span span) {
    const std::lock_guard lock(mutex_);
    spans_.push_back(std::move(span));
  }

  const std::vector<Span>& spans() const { return spans_; }

  std::shared_ptr<void> device_origin;  // where a device with a clock of its own counts from

 private:
  Stopwatch clock_;
  std::mutex mutex_;
  std::vector<Span> spans_;
};

}  // namespace ddp
