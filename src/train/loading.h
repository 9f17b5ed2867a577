#pragma once

#include "dist/world.h"
#include "tasks/task.h"
#include "util/stopwatch.h"

namespace ddp {

// Some rank cannot get its next samples. No rank has begun on them, so the work can be saved.
struct LoadError : SharedError {
  using SharedError::SharedError;
};

// Loader::load() on all ranks together. Returns the seconds that the slowest took.
inline double load_together(World& world, Loader& data, int position, int count,
                            int64_t step = 0) try {
  if (data.keeps_all()) return 0;
  const Stopwatch stopwatch;
  world.together([&] { data.load(position, count, step); });
  return stopwatch.seconds();
} catch (const SharedError& error) {
  throw LoadError(static_cast<const Error&>(error));
}

}  // namespace ddp
