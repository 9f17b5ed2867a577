#pragma once

#include <functional>
#include <memory>

namespace ddp {

// Threads that make numbered samples in their order, as far ahead as they are allowed.
class Prefetcher {
 public:
  // A thread that hangs in a file system may outlive the prefetcher, so `make` must own all that it
  // uses. It returns a function that stores the sample, which is called only while this exists.
  using Store = std::function<void()>;
  using Make = std::function<Store(int64_t)>;

  Prefetcher(int threads, int64_t first, Make make);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  // Lets the threads make the samples before `end`.
  void allow(int64_t end);

  // Waits up to so long for the samples before `end`, and returns the first that is not yet stored.
  // Throws what `make` threw, but only for one that is waited for.
  int64_t wait(int64_t end, double seconds);

  // How long wait() has been held up by the same sample.
  double stalled_seconds() const { return stalled_seconds_; }

 private:
  struct State;
  std::shared_ptr<State> state_;
  int64_t awaited_ = -1;
  double stalled_seconds_ = 0;
};

}  // namespace ddp
