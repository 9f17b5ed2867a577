#include "engine/cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <thread>

namespace ddp {
namespace {

TEST(ThreadPool, AfterAStallOneThreadDoesTheSameParts) {
  ThreadPool pool(2);
  const auto caller = std::this_thread::get_id();
  std::vector<std::thread::id> doers(7);
  const auto stall_on_other_threads = [&](int begin, int end) {
    doers[begin] = doers[end - 1] = std::this_thread::get_id();
    if (doers[begin] != caller) std::this_thread::sleep_for(Seconds(0.1));
  };
  const std::thread::id nobody;
  const auto other = testing::AllOf(testing::Ne(caller), testing::Ne(nobody));
  pool.parallel_for(kParallelWork, 7, stall_on_other_threads);
  EXPECT_THAT(doers, testing::ElementsAre(caller, nobody, caller, other, nobody, nobody, other));
  pool.parallel_for(kParallelWork, 7, stall_on_other_threads);
  EXPECT_THAT(doers, testing::ElementsAre(caller, nobody, caller, caller, nobody, nobody, caller));
}

}  // namespace
}  // namespace ddp
