#pragma once

#include <omp.h>

#include <cstdint>

namespace ddp {

// Waking threads and moving results between their caches costs about this many multiply-adds.
constexpr double kParallelWork = 1e6;

// Calls body(begin, end) on each thread's part of [0, count). It takes all threads or one, since
// OpenMP destroys the threads that a smaller team leaves out.
template <class Body>
void parallel_for(int threads, double work, int64_t count, const Body& body) {
  if (threads == 1 || work < kParallelWork) return body(0, count);
#pragma omp parallel num_threads(threads)
  {
    const int thread = omp_get_thread_num();
    const int team = omp_get_num_threads();
    body(count * thread / team, count * (thread + 1) / team);
  }
}

}  // namespace ddp
