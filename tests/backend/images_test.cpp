// Each operation on images against the plain loops, which system/twins_test.cpp holds to PyTorch.
#include "nn/images/ops.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

using testing::Each;

Images random_images(Bench& bench, int count, ImageShape shape, float bound = 1) {
  return {shape, count, bench.floats(count * shape.features(), bound)};
}

std::vector<float> values_of(Bench& bench, Images x) { return bench.get(x.data, x.size()); }

ImageShape after(Window window, ImageShape x, int channels) {
  return {window.places(x.height), window.places(x.width), channels};
}

NormParams random_norm(Bench& bench, int channels, bool relu) {
  const auto array = [&] { return bench.floats(channels); };
  return {array(),
          array(),
          array(),
          array(),
          array(),
          bench.put(std::vector(channels, 0.5F)),
          bench.put<float>({7}),
          array(),
          array(),
          relu};
}

FOR_EVERY_BACKEND(ImageOperations);

TEST_P(ImageOperations, Convolution) {
  try {
    backend_->image_ops().prepare_convolutions();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  const struct {
    int count;
    ImageShape x;
    int channels;
    Window window;
    bool bias;
  } cases[]{{0, {5, 5, 16}, 16, {3, 1, 1}, true},   {3, {9, 7, 1}, 16, {3, 1, 1}, true},
            {2, {5, 6, 16}, 32, {3, 1, 1}, true},   {2, {13, 10, 3}, 16, {7, 2, 3}, false},
            {2, {11, 9, 16}, 32, {3, 2, 1}, false}, {2, {9, 10, 32}, 16, {1, 2, 0}, false},
            {2, {4, 3, 16}, 16, {3, 1, 1}, false},  {5, {2, 2, 16}, 32, {3, 2, 1}, false},
            {3, {3, 4, 16}, 32, {1, 2, 0}, false},  {1, {1, 1, 32}, 16, {3, 1, 1}, true},
            {2, {2, 1, 5}, 16, {7, 2, 3}, false}};
  for (const auto& one : cases) {
    SCOPED_TRACE(&one - cases);
    const ImageShape out = after(one.window, one.x, one.channels);
    const int terms = std::max(one.count * out.area(), one.window.size * one.window.size * 32);
    expect_plain_results(terms, [&](Bench& bench) {
      ConvParams layer{one.window};
      const size_t weights = layer.weight_count(one.x, out);
      layer.weight = bench.floats(weights, 0.2F);
      layer.dweight = bench.floats(weights);
      layer.bias = one.bias ? bench.floats(one.channels) : nullptr;
      layer.dbias = one.bias ? bench.floats(one.channels) : nullptr;
      const Images x = random_images(bench, one.count, one.x);
      const Images y = random_images(bench, one.count, out);
      const Images dx = random_images(bench, one.count, one.x);
      ImageOps& ops = bench.backend.image_ops();
      ops.conv_forward(layer, x, y);
      ops.conv_backward(layer, x, random_images(bench, one.count, out), dx, /*accumulate=*/false);
      ops.conv_backward(layer, x, random_images(bench, one.count, out), x.in(nullptr), true);
      return Results{{"y", values_of(bench, y)},
                     {"dx", values_of(bench, dx)},
                     {"dweight", bench.get(layer.dweight, weights)},
                     {"dbias", bench.get(layer.dbias, one.bias ? one.channels : 0)}};
    });
  }
}

TEST_P(ImageOperations, BatchNorm) {
  const auto check = [&](Images one, bool relu, bool has_shortcut) {
    SCOPED_TRACE(fmt::format("{} pixels, ReLU {}, shortcut {}", one.pixels(), relu, has_shortcut));
    expect_plain_results(static_cast<int>(one.pixels()) + 16, [&](Bench& bench) {
      NormParams layer = random_norm(bench, one.channels, relu);
      layer.has_shortcut = has_shortcut;
      const auto images = [&] { return random_images(bench, one.count, one); };
      const Images x = images();
      const Images y = images();
      const Images tested = images();
      const Images dy = images();
      const float* shortcut = has_shortcut ? images().data : nullptr;
      ImageOps& ops = bench.backend.image_ops();
      ops.norm_forward(layer, x, shortcut, tested, /*training=*/false);
      ops.norm_forward(layer, x, shortcut, y, /*training=*/true);
      // The inputs are the same with a ReLU, which rounding must not be able to switch.
      for (const float z : values_of(bench, y)) EXPECT_TRUE(relu || std::abs(z) > 2e-6);
      ops.norm_backward(layer, x, y, dy, /*accumulate=*/one.count == 3);
      const auto array = [&](const float* data) { return bench.get(data, one.channels); };
      return Results{{"y", values_of(bench, y)},
                     {"tested", values_of(bench, tested)},
                     {"dx", values_of(bench, x)},
                     {"dshortcut", bench.get(dy.data, has_shortcut ? dy.size() : 0)},
                     {"dweight", array(layer.dweight)},
                     {"dbias", array(layer.dbias)},
                     {"mean", array(layer.running_mean)},
                     {"var", array(layer.running_var)},
                     {"batches", bench.get(layer.batches, 1)}};
    });
  };
  for (const auto& one : std::vector<Images>{{{2, 2, 16}, 0},
                                             {{1, 1, 48}, 1},
                                             {{1, 1, 16}, 9},
                                             {{3, 5, 48}, 3},
                                             {{9, 8, 48}, 4},
                                             {{17, 16, 32}, 4}}) {
    for (const bool relu : {false, true}) {
      for (const bool has_shortcut : {false, true}) check(one, relu, has_shortcut);
    }
  }
}

TEST_P(ImageOperations, BatchNormOfOneValueOrNoneKeepsItsStatistics) {
  Bench bench(*backend_);
  const NormParams layer = random_norm(bench, 16, /*relu=*/false);
  const std::vector<float> mean = bench.get(layer.running_mean, 16);
  for (const int count : {0, 1}) {
    const Images x = random_images(bench, count, {1, 1, 16}, /*bound=*/100);
    const Images y = random_images(bench, count, x);
    backend_->image_ops().norm_forward(layer, x, nullptr, y, /*training=*/true);
    backend_->image_ops().norm_backward(layer, x, y, random_images(bench, count, x), false);
    EXPECT_EQ(values_of(bench, y), bench.get(layer.bias, 16 * count));
    EXPECT_THAT(values_of(bench, x), Each(0));
    EXPECT_THAT(bench.get(layer.dweight, 16), Each(0));
    EXPECT_EQ(bench.get(layer.running_mean, 16), mean);
    EXPECT_THAT(bench.get(layer.running_var, 16), Each(0.5F));
    EXPECT_EQ(backend_->read(layer.batches), 7);
  }
}

TEST_P(ImageOperations, BatchNormSeesASmallVarianceBesideALargeMean) {
  Bench bench(*backend_);
  const NormParams layer = random_norm(bench, 16, /*relu=*/false);
  std::vector<float> values(16 * 300);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i / 16 % 2 == 0 ? 9999 : 10001;
  const Images x{{10, 10, 16}, 3, bench.put(values)};
  backend_->image_ops().norm_forward(layer, x, nullptr, random_images(bench, 3, x), true);
  EXPECT_THAT(bench.get(layer.scale, 16), Each(testing::FloatNear(1, 1e-5)));
}

TEST_P(ImageOperations, Pooling) {
  for (const Images& one :
       std::vector<Images>{{{4, 4, 16}, 0}, {{2, 2, 16}, 1}, {{7, 5, 48}, 2}, {{16, 18, 32}, 4}}) {
    for (const Window window : {Window{2, 2, 0}, Window{3, 2, 1}}) {
      expect_plain_results(4, [&](Bench& bench) {
        const ImageShape out = after(window, one, one.channels);
        const Images x = random_images(bench, one.count, one);
        const Images y = random_images(bench, one.count, out);
        const Images taps = random_images(bench, one.count, out);
        bench.backend.image_ops().pool_forward(window, x, y, taps.data);
        bench.backend.image_ops().pool_backward(window, random_images(bench, one.count, out),
                                                taps.data, x);
        return Results{{"y", values_of(bench, y)},
                       {"taps", values_of(bench, taps)},
                       {"dx", values_of(bench, x)}};
      });
    }
  }
}

TEST_P(ImageOperations, PoolingTakesTheFirstOfATieAndShowsNan) {
  Bench bench(*backend_);
  std::vector<float> values(4 * 16, 2);
  values[16 + 1] = NAN;
  const Images y = random_images(bench, 1, {1, 1, 16});
  float* taps = bench.floats(16);
  backend_->image_ops().pool_forward({2, 2, 0}, {{2, 2, 16}, 1, bench.put(values)}, y, taps);
  EXPECT_THAT(bench.get(y.data, 2), testing::ElementsAre(2, testing::IsNan()));
  EXPECT_THAT(bench.get(taps, 2), testing::ElementsAre(0, 1));
}

TEST_P(ImageOperations, AverageFlattenAndAdd) {
  for (const Images& one :
       std::vector<Images>{{{2, 2, 16}, 0}, {{1, 1, 32}, 3}, {{7, 6, 32}, 27}}) {
    expect_plain_results(one.area(), [&](Bench& bench) {
      const auto images = [&] { return random_images(bench, one.count, one); };
      const Images x = images();
      const Images dx = images();
      const Images spread = images();
      const Images means = random_images(bench, one.count, {1, 1, one.channels});
      const Matrix rows = bench.matrix(one.count, static_cast<int>(one.features()));
      ImageOps& ops = bench.backend.image_ops();
      ops.flatten_backward(rows, dx);
      ops.flatten_forward(x, rows);
      ops.average_backward(means, spread);
      ops.average_forward(x, means);
      ops.add(x, dx.data);
      return Results{{"sum", values_of(bench, x)},
                     {"dx", values_of(bench, dx)},
                     {"rows", bench.get(rows)},
                     {"spread", values_of(bench, spread)},
                     {"means", values_of(bench, means)}};
    });
  }
}

TEST_P(ImageOperations, Gather) {
  for (const Images& one :
       std::vector<Images>{{{2, 2, 1}, 0}, {{5, 7, 1}, 3}, {{32, 32, 3}, 12}, {{6, 3, 5}, 2}}) {
    for (const Augment augment : {Augment{}, Augment{true, true, 1}}) {
      expect_plain_results(1, [&](Bench& bench) {
        Batch batch = bench.batch(one.count, static_cast<int>(one.features()), 9);
        batch.samples.affine = reinterpret_cast<Affine*>(bench.floats(2 * one.channels, 0.01F));
        const Images x = random_images(bench, one.count, one);
        int32_t* labels = bench.put(std::vector<int32_t>(one.count));
        bench.backend.image_ops().gather(batch, augment, x, labels);
        const std::vector<int32_t> taken = bench.get(labels, one.count);
        return Results{{"x", values_of(bench, x)}, {"labels", {taken.begin(), taken.end()}}};
      });
    }
  }
}

}  // namespace
}  // namespace ddp
