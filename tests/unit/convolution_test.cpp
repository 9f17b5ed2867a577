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
      Fixture fixture(*backend);
      const Tensor x = fixture.tensor({13, 38, 30, 16});
      const Conv conv{window, x, fixture.tensor({32, window.size, window.size, 16}),
                      fixture.tensor({32}),
                      fixture.tensor({13, window.outputs(38), window.outputs(30), 32})};
      const ConvBackward back{window,
                              x,
                              conv.weight,
                              conv.y,
                              {fixture.like(conv.weight)},
                              {fixture.like(conv.bias)},
                              fixture.like(x)};
      fixture.run(conv, kOnBoth);
      fixture.run(back, kOnBoth);
      return std::array{fixture.get(conv.y), fixture.get(back.dx), fixture.get(back.dweight),
                        fixture.get(back.dbias)};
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
    Fixture fixture(memory);
    const Tensor x = fixture.tensor({12, 7, 7, 128});  // 48 tiles, which make four parts
    const Tensor weight = fixture.tensor({128, 3, 3, 128});
    const Op op(ConvBackward{
        {3, 1, 1}, x, weight, fixture.like(x), {fixture.like(weight)}, {}, fixture.like(x)});
    EXPECT_TRUE(kernels->has_kernel(op));
    kernels->run(op);
    return memory.largest;
  };
  EXPECT_GT(scratch_on(4), scratch_on(1));
  EXPECT_EQ(scratch_on(16), scratch_on(4));
}

}  // namespace
}  // namespace ddp
