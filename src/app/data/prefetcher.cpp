#include "app/data/prefetcher.h"

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "engine/core/stopwatch.h"

namespace ddp {

struct Prefetcher::State {
  int64_t first_pending() const { return pending.empty() ? next : pending.begin()->first; }
  std::exception_ptr first_error() const {
    return pending.empty() ? nullptr : pending.begin()->second;
  }

  void work() {
    std::unique_lock lock(mutex);
    while (true) {
      has_work.wait(lock, [&] { return is_stopped || next < allowed; });
      if (is_stopped) break;
      const int64_t number = next++;
      pending[number] = nullptr;
      lock.unlock();
      Store store;
      std::exception_ptr error;
      try {
        store = make(number);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      if (!error && !is_stopped) store();
      pending[number] = error;
      if (!error) pending.erase(number);
      if (first_pending() >= wanted || first_error()) done.notify_all();
    }
    --threads;
    done.notify_all();
  }

  Make make;
  int64_t next;
  int64_t allowed = 0;
  int64_t wanted = 0;
  std::map<int64_t, std::exception_ptr> pending{};  // samples that are under way, or have failed
  int threads = 0;
  bool is_stopped = false;
  std::mutex mutex{};
  std::condition_variable has_work{};
  std::condition_variable done{};
};

Prefetcher::Prefetcher(int threads, int64_t first, Make make)
    : state_(new State{.make = std::move(make), .next = first}) {
  const std::lock_guard lock(state_->mutex);
  for (; state_->threads < threads; ++state_->threads) std::thread(&State::work, state_).detach();
}

Prefetcher::~Prefetcher() {
  std::unique_lock lock(state_->mutex);
  state_->is_stopped = true;
  state_->has_work.notify_all();
  state_->done.wait_for(lock, Seconds(1), [&] { return state_->threads == 0; });
}

void Prefetcher::allow(int64_t end) {
  const std::lock_guard lock(state_->mutex);
  state_->allowed = end;
  state_->has_work.notify_all();
}

int64_t Prefetcher::wait(int64_t end, double seconds) {
  const Stopwatch stopwatch;
  std::unique_lock lock(state_->mutex);
  state_->wanted = end;
  state_->done.wait_for(lock, Seconds(seconds),
                        [&] { return state_->first_pending() >= end || state_->first_error(); });
  const int64_t pending = state_->first_pending();
  if (pending < end && state_->first_error()) std::rethrow_exception(state_->first_error());
  if (pending != awaited_ || pending >= end) stalled_seconds_ = 0;
  awaited_ = pending;
  // The wait is capped, since the job may have been suspended during it.
  if (pending < end) stalled_seconds_ += std::min(stopwatch.seconds(), 2 * seconds);
  return pending;
}

}  // namespace ddp
