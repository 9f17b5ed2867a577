#pragma once

#include <sched.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace ddp {

// Calls work(i) on all the process's CPUs. Throws the error of the lowest i that has one.
inline void in_parallel(size_t count, const std::function<void(size_t)>& work) {
  cpu_set_t cpus;
  const int threads = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::map<size_t, std::exception_ptr> errors;
  const auto run_worker = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        work(i);
      } catch (...) {
        next = count;  // no further work is started
        const std::lock_guard lock(mutex);
        errors[i] = std::current_exception();
      }
    }
  };
  std::vector<std::jthread> pool(threads);
  for (std::jthread& thread : pool) thread = std::jthread(run_worker);
  pool.clear();  // joins them
  if (!errors.empty()) std::rethrow_exception(errors.begin()->second);
}

}  // namespace ddp
