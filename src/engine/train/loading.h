#pragma once

#include "engine/core/stopwatch.h"
#include "engine/dist/world.h"
#include "engine/train/task.h"

namespace ddp {

// Some rank cannot get its next samples. No rank has begun on them, so the work can be saved.
struct LoadError : SharedError {
  using SharedError::SharedError;
};

// Loader::load() on all ranks together, which call `pause` each second that it takes. Returns the
// seconds of the slowest.
inline double load_together(World& world, Loader& data, int position, int count, int64_t step,
                            const std::function<void()>& pause) {
  if (data.keeps_all()) return 0;
  const Stopwatch stopwatch;
  for (bool has_all = false;; pause()) {
    try {
      world.together([&] { has_all = has_all || data.load(position, count, step); });
    } catch (const SharedError& error) {
      throw LoadError(static_cast<const Error&>(error));
    }
    if (world.max(has_all ? 0 : 1) == 0) break;
  }
  data.finish_loading();
  return stopwatch.seconds();
}

}  // namespace ddp
