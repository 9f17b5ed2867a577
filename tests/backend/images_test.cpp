// Each operation on images against the plain loops, which system/twins_test.cpp holds to PyTorch.
#include "app/tasks/classification.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

using testing::Each;

Tensor images(int count, int height, int width, int channels) {
  return {nullptr, {count, height, width, channels}};
}

Tensor after(Window window, Tensor x, int channels) {
  return images(x.count(), window.places(x.height()), window.places(x.width()), channels);
}

BatchNorm random_norm(Bench& bench, Tensor x) {
  const int channels = x.cols();
  const auto array = [&] { return bench.tensor({channels}); };
  return {{x, array(), array(), bench.tensor({BatchNorm::kStatistics, channels})},
          array(),
          bench.holding({nullptr, {channels}}, std::vector(channels, 0.5F)),
          bench.holding({nullptr, {1}}, {7}),
          /*training=*/true,
          bench.like(x)};
}

BatchNormBackward backward_of(Bench& bench, const BatchNorm& norm, bool accumulate = false) {
  const bool behind_shortcut = norm.relu && norm.shortcut;
  return {norm,
          bench.like(norm.x),
          {bench.like(norm.weight), accumulate},
          {bench.like(norm.bias), accumulate},
          bench.like(norm.x),
          norm.relu && !behind_shortcut,
          behind_shortcut ? norm.y : Tensor()};
}

FOR_EVERY_BACKEND(ImageOperations);

TEST_P(ImageOperations, Convolution) {
  need_convolutions();
  if (IsSkipped()) return;
  const struct {
    Tensor x;
    int channels;
    Window window;
    bool bias;
  } cases[]{
      {images(0, 5, 5, 16), 16, {3, 1, 1}, true},
      {images(3, 9, 7, 1), 16, {3, 1, 1}, true},
      {images(2, 5, 6, 16), 32, {3, 1, 1}, true},
      {images(2, 13, 10, 3), 16, {7, 2, 3}, false},
      {images(2, 11, 9, 16), 32, {3, 2, 1}, false},
      {images(2, 9, 10, 32), 16, {1, 2, 0}, false},
      {images(2, 4, 3, 16), 16, {3, 1, 1}, false},
      {images(5, 2, 2, 16), 32, {3, 2, 1}, false},
      {images(3, 3, 4, 16), 32, {1, 2, 0}, false},
      {images(1, 1, 1, 32), 16, {3, 1, 1}, true},
      {images(2, 2, 1, 5), 16, {7, 2, 3}, false},
      // Several blocks a thread, which end within a sample; and filters too many for the cache.
      {images(4, 27, 22, 16), 48, {3, 1, 1}, true},
      {images(2, 13, 14, 80), 80, {3, 1, 1}, false},
      {images(2, 41, 30, 2), 7, {3, 1, 1}, true},
      {images(2, 27, 25, 24), 20, {1, 1, 0}, true},
      {images(3, 33, 35, 3), 24, {16, 16, 0}, true}};
  for (const auto& one : cases) {
    SCOPED_TRACE(&one - cases);
    const Tensor out = after(one.window, one.x, one.channels);
    const int size = one.window.size;
    const Tuned where = one.x.count() > 0 ? kOnBoth : kOnGpu;
    expect_plain_results(
        std::max(static_cast<int>(out.rows()), size * size * 32), [&](Bench& bench) {
          const auto bias = [&] { return one.bias ? bench.tensor({one.channels}) : Tensor(); };
          const Conv conv{one.window, bench.like(one.x),
                          bench.tensor({one.channels, size, size, one.x.cols()}, 0.2F), bias(),
                          bench.like(out)};
          const ConvBackward back{
              one.window, conv.x,           conv.weight, bench.like(out), {bench.like(conv.weight)},
              {bias()},   bench.like(one.x)};
          bench.run(conv, where);
          bench.run(back, where);
          bench.run(ConvBackward{one.window,
                                 conv.x,
                                 conv.weight,
                                 bench.like(out),
                                 {back.dweight, /*accumulate=*/true},
                                 {back.dbias, /*accumulate=*/true},
                                 /*dx=*/{}},
                    where);
          const ConvBackward frozen{one.window, conv.x, conv.weight,      back.dy,
                                    {},         {},     bench.like(one.x)};
          bench.run(frozen, where);
          return Results{{"y", bench.get(conv.y)},
                         {"dx", bench.get(back.dx)},
                         {"dx of a frozen layer", bench.get(frozen.dx)},
                         {"dweight", bench.get(back.dweight)},
                         {"dbias", bench.get(back.dbias)}};
        });
  }
}

TEST_P(ImageOperations, BatchNorm) {
  const auto check = [&](Tensor shape, bool relu, bool has_shortcut) {
    SCOPED_TRACE(fmt::format("{} pixels, ReLU {}, shortcut {}", shape.rows(), relu, has_shortcut));
    expect_plain_results(static_cast<int>(shape.rows()) + 16, [&](Bench& bench) {
      BatchNorm norm = random_norm(bench, bench.like(shape));
      norm.relu = relu;
      if (has_shortcut) norm.shortcut = bench.like(shape);
      BatchNorm tested = norm;
      tested.training = false;
      tested.y = bench.like(shape);
      const Tuned where = only_if(shape.is_packed(), kOnBoth);
      for (const BatchNorm& each : {tested, norm})
        bench.run(each, only_if(shape.count() > 0, where));
      // The inputs are the same with a ReLU, which rounding must not be able to switch.
      for (const float z : bench.get(norm.y)) EXPECT_TRUE(relu || std::abs(z) > 2e-6);
      const BatchNormBackward back = backward_of(bench, norm, /*accumulate=*/shape.count() == 3);
      bench.run(back, where);
      return Results{{"y", bench.get(norm.y)},
                     {"tested", bench.get(tested.y)},
                     {"dx", bench.get(back.dx)},
                     {"dshortcut", bench.get(back.dy)},
                     {"dweight", bench.get(back.dweight)},
                     {"dbias", bench.get(back.dbias)},
                     {"mean", bench.get(norm.running_mean)},
                     {"var", bench.get(norm.running_var)},
                     {"batches", bench.get(norm.batches_tracked)}};
    });
  };
  for (const Tensor shape :
       {images(0, 2, 2, 16), images(1, 1, 1, 48), images(9, 1, 1, 16), images(3, 3, 5, 48),
        images(4, 9, 8, 48), images(4, 17, 16, 32), images(3, 3, 3, 5)}) {
    for (const bool relu : {false, true}) {
      for (const bool has_shortcut : {false, true}) check(shape, relu, has_shortcut);
    }
  }
}

TEST_P(ImageOperations, BatchNormOfOneValueOrNoneKeepsItsStatistics) {
  Bench bench(*backend_);
  for (const int count : {0, 1}) {
    const BatchNorm norm = random_norm(bench, bench.tensor({count, 1, 1, 16}, /*bound=*/100));
    const BatchNormBackward back = backward_of(bench, norm);
    const std::vector<float> mean = bench.get(norm.running_mean);
    backend_->run(norm);
    backend_->run(back);
    EXPECT_EQ(bench.get(norm.y), bench.get(norm.bias.slice(0, count)));
    EXPECT_THAT(bench.get(back.dx), Each(0));
    EXPECT_THAT(bench.get(back.dweight), Each(0));
    EXPECT_EQ(bench.get(norm.running_mean), mean);
    EXPECT_THAT(bench.get(norm.running_var), Each(0.5F));
    EXPECT_EQ(backend_->read(norm.batches_tracked[0]), 7);
  }
}

TEST_P(ImageOperations, BatchNormSeesASmallVarianceBesideALargeMean) {
  Bench bench(*backend_);
  std::vector<float> values(16 * 300);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i / 16 % 2 == 0 ? 9999 : 10001;
  const BatchNorm norm = random_norm(bench, bench.holding(images(3, 10, 10, 16), values));
  bench.run(norm, kOnBoth);
  EXPECT_THAT(bench.get(norm.statistics[BatchNorm::kScale], 16), Each(testing::FloatNear(1, 1e-5)));
  EXPECT_THAT(bench.get(norm.running_var),
              Each(testing::FloatNear(0.45F + 0.1F * 300 / 299, 1e-6)));
}

TEST_P(ImageOperations, Pooling) {
  for (const Tensor x :
       {images(0, 4, 4, 16), images(1, 2, 2, 16), images(2, 7, 5, 48), images(4, 16, 18, 32)}) {
    for (const Window window : {Window{2, 2, 0}, Window{3, 2, 1}}) {
      for (const bool relu : {false, true}) {
        expect_plain_results(4, [&](Bench& bench) {
          const Tensor out = after(window, x, x.cols());
          const MaxPool pool{window, bench.like(x), bench.like(out), bench.like(out), relu};
          bench.run(pool, kOnCpu);
          bench.run(MaxPoolBackward{window, pool.taps, bench.like(out), pool.x}, kOnCpu);
          return Results{
              {"y", bench.get(pool.y)}, {"taps", bench.get(pool.taps)}, {"dx", bench.get(pool.x)}};
        });
      }
    }
  }
}

TEST_P(ImageOperations, PoolingTakesTheFirstOfATieAndShowsNan) {
  Bench bench(*backend_);
  std::vector<float> values(4 * 16, 2);
  values[16 + 1] = NAN;
  const MaxPool pool{{2, 2, 0},
                     bench.holding(images(1, 2, 2, 16), values),
                     bench.tensor({1, 1, 1, 16}),
                     bench.tensor({1, 1, 1, 16})};
  bench.run(pool, kOnCpu);
  EXPECT_THAT(bench.get(pool.y[0], 2), testing::ElementsAre(2, testing::IsNan()));
  EXPECT_THAT(bench.get(pool.taps[0], 2), testing::ElementsAre(0, 1));
}

TEST_P(ImageOperations, AverageFlattenAndAdd) {
  for (const Tensor shape : {images(0, 2, 2, 16), images(3, 1, 1, 32), images(27, 7, 6, 32)}) {
    expect_plain_results(shape.area(), [&](Bench& bench) {
      const Tensor x = bench.like(shape);
      const Tensor dx = bench.like(shape);
      const Tensor spread = bench.like(shape);
      const Tensor means = bench.tensor({x.count(), x.cols()});
      const Tensor rows = bench.tensor({x.count(), x.area() * x.cols()});
      for (const Op& op : Ops{Flatten{dx, rows, /*backward=*/true}, Flatten{x, rows},
                              AverageBackward{means, spread}, Average{x, means}}) {
        bench.run(op, kNowhere);
      }
      bench.run(Add{x, dx, x}, kOnGpu);
      return Results{{"sum", bench.get(x)},
                     {"dx", bench.get(dx)},
                     {"rows", bench.get(rows)},
                     {"spread", bench.get(spread)},
                     {"means", bench.get(means)}};
    });
  }
}

TEST_P(ImageOperations, Gather) {
  for (const Tensor x :
       {images(0, 2, 2, 1), images(3, 5, 7, 1), images(12, 32, 32, 3), images(2, 6, 3, 5)}) {
    for (const Augment augment : {Augment{}, Augment{false, true, 1}, Augment{true, true, 1}}) {
      expect_plain_results(1, [&](Bench& bench) {
        const ImageShape image{x.cols(), x.height(), x.width()};
        const Gather gather{bench.batch(x.count(), image, 9), image, augment, bench.like(x),
                            bench.labels(x.count(), 1)};
        bench.run(gather, only_if(!augment.crop, kOnCpu));
        return Results{{"x", bench.get(gather.x)}, {"labels", bench.get(gather.labels)}};
      });
    }
  }
}

TEST_P(ImageOperations, ErasingAndMixing) {
  for (const int count : {0, 5}) {
    for (const Recipe& recipe :
         {Recipe{.augment = "flip", .reprob = 0.5, .mixup = 0.4, .label_smoothing = 0.1},
          {.augment = "crop", .cutmix = 2}}) {
      expect_plain_results(16, [&](Bench& bench) -> Results {
        const Classification task({.input = {3, 9, 40}, .classes = 7}, recipe);
        Inputs inputs;
        Model model(
            bench.backend,
            [&](Tape& tape) {
              if (tape.training) inputs = task.inputs(tape);
              for (const auto& input : inputs) Storage::of(input.second).is_output = true;
              return Tensor();
            },
            5);
        MicroBatch batch = bench.batch(count, {3, 9, 40}, 7);
        batch.global_size = 14;
        model.backpropagate(batch, [](size_t) {});
        return {{"x", bench.get(located(inputs["pixel_values"], batch))},
                {"targets", bench.get(located(inputs["labels"], batch))}};
      });
    }
  }
}

}  // namespace
}  // namespace ddp
