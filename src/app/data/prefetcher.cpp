#include "app/data/prefetcher.h"

#include <thread>
#include <utility>

#include "engine/core/stopwatch.h"

namespace ddp {

struct Prefetcher::State {
  int64_t first_open() const { return open.empty() ? next : open.begin()->first; }
  std::exception_ptr first_error() const { return open.empty() ? nullptr : open.begin()->second; }

  void work() {
    std::unique_lock lock(mutex);
    while (to_do.wait(lock, [&] { return is_over || next < allowed; }), !is_over) {
      const int64_t number = next++;
      open[number];
      lock.unlock();
      Keep keep;
      std::exception_ptr error;
      try {
        keep = make(number);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      if (!error && !is_over) keep();
      error ? void(open[number] = error) : void(open.erase(number));
      if (first_open() >= wanted || first_error()) done.notify_all();
    }
    --threads;
    done.notify_all();
  }

  Make make;
  int64_t next;
  int64_t allowed = 0;
  int64_t wanted = 0;
  std::map<int64_t, std::exception_ptr> open{};  // begun or failed
  int threads = 0;
  bool is_over = false;
  std::mutex mutex{};
  std::condition_variable to_do{};
  std::condition_variable done{};
};

Prefetcher::Prefetcher(int threads, int64_t first, Make make)
    : state_(new State{std::move(make), first}) {
  const std::lock_guard lock(state_->mutex);
  for (; state_->threads < threads; ++state_->threads) std::thread(&State::work, state_).detach();
}

Prefetcher::~Prefetcher() {
  std::unique_lock lock(state_->mutex);
  state_->is_over = true;
  state_->to_do.notify_all();
  state_->done.wait_for(lock, Seconds(1), [&] { return state_->threads == 0; });
}

void Prefetcher::allow(int64_t end) {
  const std::lock_guard lock(state_->mutex);
  state_->allowed = end;
  state_->to_do.notify_all();
}

int64_t Prefetcher::wait(int64_t end, double seconds) {
  const Stopwatch stopwatch;
  std::unique_lock lock(state_->mutex);
  state_->wanted = end;
  state_->done.wait_for(lock, Seconds(seconds),
                        [&] { return state_->first_open() >= end || state_->first_error(); });
  const int64_t open = state_->first_open();
  if (open < end && state_->first_error()) std::rethrow_exception(state_->first_error());
  if (std::exchange(awaited_, open) != open || open >= end) stalled_seconds_ = 0;
  // A job may have been suspended meanwhile.
  if (open < end) stalled_seconds_ += std::min(stopwatch.seconds(), 2 * seconds);
  return open;
}

}  // namespace ddp
