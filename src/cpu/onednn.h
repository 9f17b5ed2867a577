// What oneDNN does for the fast backend: convolutions, and the products of small ones.
#pragma once

#include <array>
#include <set>
#include <vector>

#include "cpu/thread_pool.h"
#include "ops/small_conv.h"

namespace ddp {

// oneDNN's own threads would spin for one that another program keeps from its core, and its results
// change with their number. So the thread pool divides the work, and oneDNN does each part on one
// thread.
class OneDnn {
 public:
  explicit OneDnn(ThreadPool& pool, bool is_reproducible = false);
  ~OneDnn();

  // c = a b + (keep ? c : 0)
  void multiply(Factor a, Factor b, bool keep, Tensor c);

  // For at least one image. Images stay as they are, channels last; only weights
  // are copied into oneDNN's own layout.
  void convolve(const Conv& op);
  void convolve(const ConvBackward& op);

 private:
  class Worker;
  using Task = std::array<int, 10>;  // an operation and its sizes

  template <class Body>
  void split(const Task& task, double work, int count, const Body& body);

  // In each round, every thread takes at most `each` samples, or else all share all of them.
  struct Rounds {
    int each = 1;
    int samples;
    double work;
  };
  Rounds rounds_of(const Conv& op) const;
  void convolve_round(const ConvBackward& op, const Rounds& rounds);

  ThreadPool& pool_;
  bool is_reproducible_;
  std::vector<Worker> workers_;  // one for each part
  std::set<Task> known_;
};

}  // namespace ddp
