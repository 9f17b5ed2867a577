#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>

#include "data/image.h"

namespace ddp {

// Threads that make numbered images in their order, as far ahead as they are allowed.
class Prefetcher {
 public:
  // A thread that a file system holds may outlive this, so `make` owns all that it uses. `keep` is
  // never called after the end of this.
  using Make = std::function<Image(int64_t)>;
  using Keep = std::function<void(int64_t, const Image&)>;

  Prefetcher(int threads, int64_t first, Make make, Keep keep);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  void allow(int64_t end);

  // Waits up to so long for the images before `end`, and returns the first that is not yet kept.
  // Throws what `make` threw, but only for one that is waited for.
  int64_t wait(int64_t end, double seconds);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ddp
