// What the threads do to a convolution. backend/images_test.cpp checks its results.
#include "engine/cpu/fast_backend.h"
#include "engine/cpu/image_kernels.h"
#include "engine/cpu/plain_backend.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

TEST(Convolution, IfReproducibleGivesTheSameBitsOnAnyThreads) {
  for (const Window window : {Window{3, 1, 1}, Window{3, 2, 1}, Window{1, 1, 0}}) {
    const auto on = [&](int threads) {
      const std::unique_ptr<Backend> backend = make_fast_backend(threads, /*is_reproducible=*/true);
      Bench bench(*backend);
      const Tensor x = bench.tensor({13, 38, 30, 16});
      const Conv conv{window, x, bench.tensor({32, window.size, window.size, 16}),
                      bench.tensor({32}),
                      bench.tensor({13, window.places(38), window.places(30), 32})};
      const ConvBackward back{
          window,       x, conv.weight, conv.y, {bench.like(conv.weight)}, {bench.like(conv.bias)},
          bench.like(x)};
      bench.run(conv, kOnBoth);
      bench.run(back, kOnBoth);
      return std::array{bench.get(conv.y), bench.get(back.dx), bench.get(back.dweight),
                        bench.get(back.dbias)};
    };
    const auto alone = on(1);
    for (const int threads : {2, 5}) EXPECT_TRUE(on(threads) == alone) << window.size << threads;
  }
}

TEST(Convolution, ThreadsThatItCannotUseTakeNoScratchOfTheirOwn) {
  struct Watched : PlainBackend {
    std::shared_ptr<void> allocate(size_t bytes) override {
      largest = std::max(largest, bytes);
      return PlainBackend::allocate(bytes);
    }
    size_t largest = 0;
  };
  const auto scratch_on = [](int threads) {
    Watched memory;
    ThreadPool pool(threads);
    const auto products = make_token_kernels(memory, pool);
    const auto kernels = make_image_kernels(memory, pool, *products, /*is_reproducible=*/false);
    Bench bench(memory);
    const Tensor x = bench.tensor({12, 7, 7, 128});  // 48 tiles, which make four parts
    const Tensor weight = bench.tensor({128, 3, 3, 128});
    EXPECT_TRUE(kernels->run(ConvBackward{
        {3, 1, 1}, x, weight, bench.like(x), {bench.like(weight)}, {}, bench.like(x)}));
    return memory.largest;
  };
  EXPECT_GT(scratch_on(4), scratch_on(1));
  EXPECT_EQ(scratch_on(16), scratch_on(4));
}

}  // namespace
}  // namespace ddp
