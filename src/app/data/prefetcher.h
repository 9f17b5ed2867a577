#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

namespace ddp {

// Threads that make numbered samples in their order, as far ahead as they are allowed.
class Prefetcher {
 public:
  // A thread that a file system holds may outlive this, so `make` owns all that it uses. It returns
  // what stores the sample, which is never called after the end of this.
  using Keep = std::function<void()>;
  using Make = std::function<Keep(int64_t)>;

  Prefetcher(int threads, int64_t first, Make make);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  void allow(int64_t end);

  // Waits up to so long for the samples before `end`, and returns the first that is not yet kept.
  // Throws what `make` threw, but only for one that is waited for.
  int64_t wait(int64_t end, double seconds);

  // For how long the waits have ended at one and the same sample.
  double stalled_seconds() const { return stalled_seconds_; }

 private:
  struct State;
  std::shared_ptr<State> state_;
  int64_t awaited_ = -1;
  double stalled_seconds_ = 0;
};

}  // namespace ddp
