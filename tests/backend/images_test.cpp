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
  return images(x.count(), window.outputs(x.height()), window.outputs(x.width()), channels);
}

BatchNorm random_norm(Fixture& fixture, Tensor x) {
  const int channels = x.cols();
  const auto array = [&] { return fixture.tensor({channels}); };
  return {{x, array(), array(), fixture.tensor({BatchNorm::kStatistics, channels})},
          array(),
          fixture.holding({channels}, std::vector(channels, 0.5F)),
          fixture.holding({1}, {7}),
          /*training=*/true,
          fixture.like(x)};
}

BatchNormBackward backward_of(Fixture& fixture, const BatchNorm& norm, bool accumulate = false) {
  const bool behind_shortcut = norm.relu && norm.shortcut;
  return {norm,
          fixture.like(norm.x),
          {fixture.like(norm.weight), accumulate},
          {fixture.like(norm.bias), accumulate},
          fixture.like(norm.x),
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
        std::max(static_cast<int>(out.rows()), size * size * 32), [&](Fixture& fixture) {
          const auto bias = [&] { return one.bias ? fixture.tensor({one.channels}) : Tensor(); };
          const Conv conv{one.window, fixture.like(one.x),
                          fixture.tensor({one.channels, size, size, one.x.cols()}, 0.2F), bias(),
                          fixture.like(out)};
          const ConvBackward back{one.window,
                                  conv.x,
                                  conv.weight,
                                  fixture.like(out),
                                  {fixture.like(conv.weight)},
                                  {bias()},
                                  fixture.like(one.x)};
          fixture.run(conv, where);
          fixture.run(back, where);
          fixture.run(ConvBackward{one.window,
                                   conv.x,
                                   conv.weight,
                                   fixture.like(out),
                                   {back.dweight, /*accumulate=*/true},
                                   {back.dbias, /*accumulate=*/true},
                                   /*dx=*/{}},
                      where);
          const ConvBackward frozen{one.window, conv.x, conv.weight,        back.dy,
                                    {},         {},     fixture.like(one.x)};
          fixture.run(frozen, where);
          return Results{{"y", fixture.get(conv.y)},
                         {"dx", fixture.get(back.dx)},
                         {"dx of a frozen layer", fixture.get(frozen.dx)},
                         {"dweight", fixture.get(back.dweight)},
                         {"dbias", fixture.get(back.dbias)}};
        });
  }
}

TEST_P(ImageOperations, BatchNorm) {
  const auto check = [&](Tensor shape, bool relu, bool has_shortcut) {
    SCOPED_TRACE(fmt::format("{} pixels, ReLU {}, shortcut {}", shape.rows(), relu, has_shortcut));
    expect_plain_results(static_cast<int>(shape.rows()) + 16, [&](Fixture& fixture) {
      BatchNorm norm = random_norm(fixture, fixture.like(shape));
      norm.relu = relu;
      if (has_shortcut) norm.shortcut = fixture.like(shape);
      BatchNorm tested = norm;
      tested.training = false;
      tested.y = fixture.like(shape);
      const Tuned where = only_if(shape.is_packed(), kOnCpu);
      for (const BatchNorm& each : {tested, norm})
        fixture.run(each, only_if(shape.count() > 0, where));
      // The inputs are the same with a ReLU, which rounding must not be able to switch.
      for (const float z : fixture.get(norm.y)) EXPECT_TRUE(relu || std::abs(z) > 2e-6);
      const BatchNormBackward back = backward_of(fixture, norm, /*accumulate=*/shape.count() == 3);
      fixture.run(back, where);
      return Results{{"y", fixture.get(norm.y)},
                     {"tested", fixture.get(tested.y)},
                     {"dx", fixture.get(back.dx)},
                     {"dshortcut", fixture.get(back.dy)},
                     {"dweight", fixture.get(back.dweight)},
                     {"dbias", fixture.get(back.dbias)},
                     {"mean", fixture.get(norm.running_mean)},
                     {"var", fixture.get(norm.running_var)},
                     {"batches", fixture.get(norm.batches_tracked)}};
    });
  };
  // In the last, each thread of a GPU adds up several pixels.
  for (const Tensor shape :
       {images(0, 2, 2, 16), images(1, 1, 1, 48), images(9, 1, 1, 16), images(3, 3, 5, 48),
        images(4, 9, 8, 48), images(4, 17, 16, 32), images(3, 3, 3, 5), images(3, 7, 5, 32)}) {
    for (const bool relu : {false, true}) {
      for (const bool has_shortcut : {false, true}) check(shape, relu, has_shortcut);
    }
  }
}

TEST_P(ImageOperations, BatchNormOfOneValueOrNoneKeepsItsStatistics) {
  Fixture fixture(*backend_);
  for (const int count : {0, 1}) {
    const BatchNorm norm = random_norm(fixture, fixture.tensor({count, 1, 1, 16}, /*bound=*/100));
    const BatchNormBackward back = backward_of(fixture, norm);
    const std::vector<float> mean = fixture.get(norm.running_mean);
    backend_->run(norm);
    backend_->run(back);
    EXPECT_EQ(fixture.get(norm.y), fixture.get(norm.bias.slice(0, count)));
    EXPECT_THAT(fixture.get(back.dx), Each(0));
    EXPECT_THAT(fixture.get(back.dweight), Each(0));
    EXPECT_EQ(fixture.get(norm.running_mean), mean);
    EXPECT_THAT(fixture.get(norm.running_var), Each(0.5F));
    EXPECT_EQ(backend_->read(norm.batches_tracked[0]), 7);
  }
}

TEST_P(ImageOperations, BatchNormSeesASmallVarianceBesideALargeMean) {
  Fixture fixture(*backend_);
  std::vector<float> values(16 * 300);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i / 16 % 2 == 0 ? 9999 : 10001;
  const BatchNorm norm = random_norm(fixture, fixture.holding(images(3, 10, 10, 16), values));
  fixture.run(norm, kOnCpu);
  EXPECT_THAT(fixture.get(norm.statistics[BatchNorm::kScale], 16),
              Each(testing::FloatNear(1, 1e-5)));
  EXPECT_THAT(fixture.get(norm.running_var),
              Each(testing::FloatNear(0.45F + 0.1F * 300 / 299, 1e-6)));
}

TEST_P(ImageOperations, Pooling) {
  for (const Tensor x :
       {images(0, 4, 4, 16), images(1, 2, 2, 16), images(2, 7, 5, 48), images(4, 16, 18, 32)}) {
    for (const Window window : {Window{2, 2, 0}, Window{3, 2, 1}}) {
      for (const bool relu : {false, true}) {
        expect_plain_results(4, [&](Fixture& fixture) {
          const Tensor out = after(window, x, x.cols());
          const MaxPool pool{window, fixture.like(x), fixture.like(out), fixture.like(out), relu};
          fixture.run(pool, kOnCpu);
          fixture.run(MaxPoolBackward{window, pool.taps, fixture.like(out), pool.x}, kOnCpu);
          return Results{{"y", fixture.get(pool.y)},
                         {"taps", fixture.get(pool.taps)},
                         {"dx", fixture.get(pool.x)}};
        });
      }
    }
  }
}

TEST_P(ImageOperations, PoolingTakesTheFirstOfATieAndShowsNan) {
  Fixture fixture(*backend_);
  std::vector<float> values(4 * 16, 2);
  values[16 + 1] = NAN;
  const MaxPool pool{{2, 2, 0},
                     fixture.holding(images(1, 2, 2, 16), values),
                     fixture.tensor({1, 1, 1, 16}),
                     fixture.tensor({1, 1, 1, 16})};
  fixture.run(pool, kOnCpu);
  EXPECT_THAT(fixture.get(pool.y[0], 2), testing::ElementsAre(2, testing::IsNan()));
  EXPECT_THAT(fixture.get(pool.taps[0], 2), testing::ElementsAre(0, 1));
}

TEST_P(ImageOperations, AverageFlattenAndAdd) {
  for (const Tensor shape : {images(0, 2, 2, 16), images(3, 1, 1, 32), images(27, 7, 6, 32)}) {
    expect_plain_results(shape.area(), [&](Fixture& fixture) {
      const Tensor x = fixture.like(shape);
      const Tensor dx = fixture.like(shape);
      const Tensor spread = fixture.like(shape);
      const Tensor means = fixture.tensor({x.count(), x.cols()});
      const Tensor rows = fixture.tensor({x.count(), x.area() * x.cols()});
      for (const Op& op : Ops{FlattenBackward{{dx, rows}}, Flatten{x, rows},
                              AverageBackward{means, spread}, Average{x, means}}) {
        fixture.run(op, kNowhere);
      }
      fixture.run(Add{x, dx, x}, kOnGpu);
      return Results{{"sum", fixture.get(x)},
                     {"dx", fixture.get(dx)},
                     {"rows", fixture.get(rows)},
                     {"spread", fixture.get(spread)},
                     {"means", fixture.get(means)}};
    });
  }
}

TEST_P(ImageOperations, Gather) {
  for (const Tensor x :
       {images(0, 2, 2, 1), images(3, 5, 7, 1), images(12, 32, 32, 3), images(2, 6, 3, 5)}) {
    for (const Augment augment : {Augment{}, Augment{false, true, 1}, Augment{true, true, 1}}) {
      expect_plain_results(1, [&](Fixture& fixture) {
        const ImageShape image{x.cols(), x.height(), x.width()};
        const Gather gather{fixture.batch(x.count(), image, 9), image, augment, fixture.like(x),
                            fixture.labels(x.count(), 1)};
        fixture.run(gather, only_if(!augment.crop, kOnCpu));
        return Results{{"x", fixture.get(gather.x)}, {"labels", fixture.get(gather.labels)}};
      });
    }
  }
}

TEST_P(ImageOperations, ErasingAndMixing) {
  for (const int count : {0, 5}) {
    for (const Recipe& recipe :
         {Recipe{.augment = "flip", .reprob = 0.5, .mixup = 0.4, .label_smoothing = 0.1},
          {.augment = "crop", .cutmix = 2}}) {
      expect_plain_results(16, [&](Fixture& fixture) -> Results {
        const Classification task({.input = {3, 9, 40}, .classes = 7}, recipe);
        Inputs inputs;
        Model model(
            fixture.backend,
            [&](Tape& tape) {
              if (tape.training) inputs = task.inputs(tape);
              for (const auto& input : inputs) Storage::of(input.second).is_output = true;
              return Tensor();
            },
            5);
        MicroBatch batch = fixture.batch(count, {3, 9, 40}, 7);
        batch.global_size = 14;
        model.backpropagate(batch);
        return {{"x", fixture.get(located(inputs["pixel_values"], batch))},
                {"targets", fixture.get(located(inputs["labels"], batch))}};
      });
    }
  }
}

}  // namespace
}  // namespace ddp
