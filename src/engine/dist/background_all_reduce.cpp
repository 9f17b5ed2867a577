#include <condition_variable>
#include <deque>
#include <thread>

#include "engine/dist/communicator.h"
#include "engine/dist/world.h"

namespace ddp {
namespace {

// MPI moves data only while a thread is inside it, so a non-blocking all-reduce would stand still
// during backward. The main thread makes no call to the world until the all-reduces are finished.
// It does not average weights, since fused SGD would leave nothing to overlap.
class BackgroundAllReduce final : public Communicator {
 public:
  BackgroundAllReduce(World& world, std::unique_ptr<Communicator> inner)
      : world_(world),
        inner_(std::move(inner)),
        thread_([this](const std::stop_token& stop) { work(stop); }) {}

  std::string name() const override { return inner_->name() + ", beside backward"; }
  size_t usual_bucket(size_t gradients) const override { return inner_->usual_bucket(gradients); }
  void trace_into(Timeline* timeline) override { inner_->trace_into(timeline); }

  void start_all_reduce(float* gradients, size_t count) override {
    world_.nap_while_waiting(true);  // backward needs the core
    const std::lock_guard lock(mutex_);
    buckets_.emplace_back(gradients, count);
    changed_.notify_all();
  }

  void finish_all_reduces() override {
    world_.nap_while_waiting(false);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return buckets_.empty() || error_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!error_ && changed_.wait(lock, stop, [this] { return !buckets_.empty(); })) {
      const std::span<float> bucket = buckets_.front();
      lock.unlock();
      std::exception_ptr error;
      try {
        inner_->start_all_reduce(bucket.data(), bucket.size());
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = error;
      buckets_.pop_front();
      changed_.notify_all();
    }
  }

  World& world_;
  std::unique_ptr<Communicator> inner_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::span<float>> buckets_;  // the first is being all-reduced
  std::exception_ptr error_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Communicator> in_background(World& world, std::unique_ptr<Communicator> inner) {
  return std::make_unique<BackgroundAllReduce>(world, std::move(inner));
}

}  // namespace ddp
