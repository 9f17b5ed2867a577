#include "cpu/thread_pool.h"

#include <gmock/gmock.h>

#include <thread>

#include "cpu/onednn.h"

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

// The first call of each size runs on one thread, and so shows what a pool that rests would give.
TEST(ThreadPool, OneDnnGivesTheSameBitsWhoeverDoesTheParts) {
  constexpr int kImages = 7, kSide = 12, kChannels = 32, kWeights = kChannels * kChannels * 9;
  std::vector<float> x(kImages * kSide * kSide * kChannels);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  std::vector<float> weight(x.begin() + 5, x.begin() + 5 + kWeights);
  const auto images = [&](std::vector<float>& data) {
    return Tensor(data.data(), {kImages, kSide, kSide, kChannels});
  };
  const auto filters = [&](std::vector<float>& data) {
    return Tensor(data.data(), {kChannels, 3, 3, kChannels});
  };
  const auto gradient = [&](OneDnn& onednn) {
    std::vector<float> y(x.size());
    std::vector<float> dweight(kWeights);
    onednn.convolve(Conv{{3, 1, 1}, images(x), filters(weight), {}, images(y)});
    onednn.convolve(
        ConvBackward{{3, 1, 1}, images(x), filters(weight), images(y), {filters(dweight)}, {}, {}});
    return dweight;
  };
  ThreadPool one(1);
  OneDnn alone(one);
  const std::vector<float> whole = gradient(alone);
  for (const int threads : {3, 9}) {
    ThreadPool pool(threads);
    OneDnn onednn(pool);
    const std::vector<float> first = gradient(onednn);
    EXPECT_EQ(gradient(onednn), first);
    // Sums of a thousand products in another order.
    EXPECT_THAT(first,
                testing::Pointwise(testing::FloatNear(1e-5F * std::ranges::max(whole)), whole));
  }
}

}  // namespace
}  // namespace ddp
