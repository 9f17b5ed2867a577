#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "engine/core/stopwatch.h"
#include "engine/core/tensor.h"

namespace ddp {

// Waking threads and moving results between their caches costs about this many multiply-adds.
constexpr double kParallelWork = 1e6;
constexpr double kWorkPerElement = 30;  // in a loop that waits for memory

// Of a product with the weights, and of a pass over x: in multiply-adds, or as many as take as
// long.
inline double work(Tensor weight, Tensor x) {
  return static_cast<double>(weight.size()) * static_cast<double>(x.rows());
}
inline double work(Tensor x) { return kWorkPerElement * static_cast<double>(x.size()); }

// OpenMP threads that step aside when they do harm. Where other programs want the cores too, a loop
// of microseconds waits milliseconds for a thread that has none. So the pool keeps account of the
// time that it saves, and after a loss leaves the work to one thread for a while.
class ThreadPool {
 public:
  explicit ThreadPool(int size) : size_(size) {}

  int parts(double work) const { return work < kParallelWork ? 1 : size_; }

  // Calls body(begin, end) on parts of [0, count). The parts do not depend on who does them, so
  // neither does the result.
  template <class Body>
  void parallel_for(double work, int64_t count, const Body& body) {
    parallel_for_numbered(work, count, [&](int, int64_t begin, int64_t end) { body(begin, end); });
  }

  // The same with body(part, begin, end). All threads take part or one, since OpenMP destroys those
  // that a smaller pool leaves out.
  template <class Body>
  void parallel_for_numbered(double work, int64_t count, const Body& body) {
    if (parts(work) == 1 || since_loss_.seconds() < rest_) return run_alone(work, count, body);
    const auto begin_of = [&](int part) { return count * part / size_; };
    const Stopwatch whole;
    double quickest = INFINITY;  // seconds an item
#pragma omp parallel for num_threads(size_) reduction(min : quickest)
    for (int part = 0; part < size_; ++part) {
      const Stopwatch own;
      body(part, begin_of(part), begin_of(part + 1));
      const int64_t items = begin_of(part + 1) - begin_of(part);
      if (items > 0) quickest = std::min(quickest, own.seconds() / static_cast<double>(items));
    }
    if (count > 0) account(static_cast<double>(count) * quickest - whole.seconds());
  }

 private:
  // In seconds. Savings carry the pool over the odd interruption.
  static constexpr double kMostSaved = 0.02;
  static constexpr double kWaking = 0.002;  // after a rest, which must not bring on the next
  static constexpr double kLongestRest = 1;
  static constexpr double kRestPerLoss = 30;

  // The same parts, all on this thread.
  template <class Body>
  void run_alone(double work, int64_t count, const Body& body) const {
    const int all = parts(work);
    for (int part = 0; part < all; ++part) body(part, count * part / all, count * (part + 1) / all);
  }

  void account(double gain) {
    saved_ = std::min(saved_ + gain, kMostSaved);
    if (saved_ >= 0) return;
    rest_ = std::min(-saved_ * kRestPerLoss, kLongestRest);
    since_loss_ = {};
    saved_ = kWaking;
  }

  int size_;
  double saved_ = kMostSaved;
  double rest_ = 0;
  Stopwatch since_loss_;
};

}  // namespace ddp
