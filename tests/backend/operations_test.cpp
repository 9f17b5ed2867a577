// Each operation of a backend against the plain loops. gradients_test.cpp checks those by calculus,
// and program/golden_test.cpp against PyTorch.
#include <cfloat>

#include "support/backend_test.h"

namespace ddp {
namespace {

struct Shape {
  int rows;
  int in;
  int out;
};

// Empty, single, either side of a vector, a tile and a block, and enough to share among threads.
constexpr Shape kShapes[]{{0, 16, 3},    {0, 5, 70},   {1, 1, 1},      {1, 16, 1},
                          {2, 3, 5},     {3, 15, 17},  {5, 17, 15},    {7, 32, 16},
                          {6, 48, 11},   {13, 97, 4},  {63, 31, 65},   {64, 784, 10},
                          {65, 129, 63}, {67, 208, 7}, {131, 784, 13}, {70, 200, 133}};

constexpr GradientSink::Mode kModes[]{GradientSink::overwrite, GradientSink::accumulate,
                                      GradientSink::descend};

constexpr Criterion kCriteria[]{{}, {Criterion::cross_entropy, 0.25F}, {Criterion::mse}};

// Pairs the criteria with the modes in another way for each shape, since all pairs take too long.
Criterion criterion_for(Shape shape, GradientSink::Mode mode) {
  return kCriteria[(shape.rows + mode) % 3];
}

template <class Check>
void for_each_shape(const Check& check) {
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(fmt::format("{} rows, {} -> {}", shape.rows, shape.in, shape.out));
    check(shape);
  }
}

std::map<std::string, std::vector<float>> arrays_of(Bench& bench, const LinearParams& layer) {
  return {{"weight", bench.get(layer.weight)},
          {"bias", bench.get(layer.bias)},
          {"dweight", bench.get(layer.dweight)},
          {"dbias", bench.get(layer.dbias)}};
}

void head_by_parts(Bench& bench, Criterion criterion, const LinearParams& layer, Matrix x,
                   const int32_t* labels, Matrix dx, GradientSink sink, float* loss) {
  const Matrix y = bench.matrix(x.rows, layer.weight.rows);
  const Matrix dy = bench.matrix(x.rows, layer.weight.rows);
  bench.backend.linear_forward(layer, x, y);
  bench.backend.loss_backward(criterion, y, labels, 0.125F, dy, loss);
  bench.backend.linear_backward(layer, x, y, dy, dx, sink);
}

FOR_EVERY_BACKEND(Operations);

TEST_P(Operations, MemoryIsZeroedAndAligned) {
  const auto memory = backend_->make<int32_t>(1001);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
  EXPECT_THAT(Bench(*backend_).get(memory.get(), 1001), testing::Each(0));
}

TEST_P(Operations, GatherFollowsTheOrderAndNormalises) {
  Bench bench(*backend_);
  const Samples samples{.pixels = bench.put<uint8_t>({0, 1, 10, 11, 20, 21, 30, 255}),
                        .labels = bench.put<int32_t>({4, 5, 6, 7}),
                        .order = bench.put<int32_t>({2, 3, 0, 1}),
                        .count = 4,
                        .features = 2,
                        .scale = 0.5F,
                        .shift = -1};
  const Matrix x = bench.matrix(2, 2);
  int32_t* labels = bench.put<int32_t>({0, 0});
  backend_->gather({samples, bench.put<StepState>({{}}), /*first=*/1, /*stride=*/2, 2}, x, labels);
  EXPECT_THAT(bench.get(x[0], 2), testing::ElementsAre(14, 126.5));
  EXPECT_THAT(bench.get(x[1], 2), testing::ElementsAre(4, 4.5));
  EXPECT_THAT(bench.get(labels, 2), testing::ElementsAre(7, 5));
}

TEST_P(Operations, Gather) {
  const auto check = [&](Shape shape) {
    expect_plain_results(1, [&](Bench& bench) -> Results {
      const Matrix x = bench.matrix(shape.rows, shape.in);
      int32_t* labels = bench.put(std::vector<int32_t>(shape.rows, -1));
      bench.backend.gather(bench.batch(shape.rows, shape.in, shape.out), x, labels);
      const std::vector<int32_t> got = bench.get(labels, shape.rows);
      return {{"x", bench.get(x)}, {"labels", {got.begin(), got.end()}}};
    });
  };
  for_each_shape(check);
  for (const int in : {1027, 3072}) check({2, in, 3});  // more than a GPU's block takes at once
}

TEST_P(Operations, EveryThreadSeesTheBatchThatWasGatheredLast) {
  expect_plain_results(784, [&](Bench& bench) {
    const LinearParams layer = bench.layer(784, 24, /*relu=*/false);
    const Matrix room = bench.matrix(170, 784);
    int32_t* labels = bench.put(std::vector<int32_t>(room.rows));
    // Threads gather a copy each of the middling batches, and share the large one.
    for (const int rows : {64, 170, 60}) {
      const Matrix x = room.slice(0, rows);
      const Matrix y = bench.matrix(rows, 24);
      bench.backend.gather(bench.batch(rows, 784, 24), x, labels);
      bench.backend.linear_forward(layer, x, y);
      bench.backend.linear_backward(layer, x, y, y, /*dx=*/{}, {GradientSink::accumulate});
    }
    return arrays_of(bench, layer);
  });
}

TEST_P(Operations, LinearForward) {
  const auto check = [&](Shape shape) {
    for (const bool relu : {false, true}) {
      expect_plain_results(shape.in, [&](Bench& bench) -> Results {
        const LinearParams layer = bench.layer(shape.in, shape.out, relu);
        const Matrix y = bench.matrix(shape.rows, shape.out);
        bench.backend.linear_forward(layer, bench.matrix(shape.rows, shape.in), y);
        return {{"y", bench.get(y)}};
      });
    }
  };
  for_each_shape(check);
  if (backend_->device() == "cpu") check({517, 1031, 509});  // large enough for oneDNN
}

TEST_P(Operations, LinearBackward) {
  const auto check = [&](Shape shape) {
    for (const GradientSink::Mode mode : kModes) {
      for (const bool relu : {false, true}) {
        expect_plain_results(std::max(shape.rows, shape.out), [&](Bench& bench) {
          const LinearParams layer = bench.layer(shape.in, shape.out, relu);
          const Matrix x = bench.matrix(shape.rows, shape.in);
          const Matrix y = bench.matrix(shape.rows, shape.out);
          const Matrix dy = bench.matrix(shape.rows, shape.out);
          const Matrix dx = bench.matrix(shape.rows, shape.in);
          bench.backend.linear_backward(layer, x, y, dy, dx, {mode, bench.batch(0, 1, 1).state});
          Results results = arrays_of(bench, layer);
          results["dx"] = bench.get(dx);
          return results;
        });
      }
    }
  };
  for_each_shape(check);
  for (const int out : {32, 40}) check({700, 2, out});  // a GPU's blocks share the rows
}

TEST_P(Operations, Dropout) {
  const auto check = [&](Shape shape) {
    expect_plain_results(0, [&](Bench& bench) -> Results {
      const Matrix x = bench.matrix(shape.rows, shape.out);
      bench.backend.dropout({0.3F, /*seed=*/7, /*first_unit=*/5}, bench.batch(shape.rows, 1, 1), x);
      return {{"x", bench.get(x)}};
    });
  };
  for_each_shape(check);
  check({2, 1, 700});  // more than a GPU's block takes at once
}

TEST_P(Operations, ClipScalesOnlyANormAboveTheLimit) {
  // The last has more gradients than a GPU's grid takes at once.
  for (const auto& [rows, limit] : {std::pair(1, 0.5F), {300, 0.5F}, {300, 99}, {66000, 99}}) {
    Bench bench(*backend_);
    const Matrix gradients = bench.matrix(rows, 13);
    std::vector<float> expected = bench.get(gradients);
    double squares = 0;
    for (const double g : expected) squares += g * g;
    const double factor = std::min(1.0, limit / (std::sqrt(squares) + 1e-6));
    for (float& g : expected) g = static_cast<float>(g * factor);
    backend_->clip(gradients.data, gradients.size(), limit);
    EXPECT_LE(largest_difference(bench.get(gradients), expected), 4 * FLT_EPSILON * factor) << rows;
  }
}

TEST_P(Operations, LossAndScore) {
  const auto check = [&](Shape shape, Criterion criterion, float spread) {
    expect_plain_results(shape.rows + shape.out, [&](Bench& bench) -> Results {
      const Matrix logits = bench.matrix(shape.rows, shape.out, spread);
      const Matrix dlogits = bench.matrix(shape.rows, shape.out);
      const int32_t* labels = bench.labels(shape.rows, shape.out);
      float* loss = bench.put<float>({2});
      Score* total = bench.put<Score>({{1, 1}});
      bench.backend.score(criterion, logits, labels, total);
      bench.backend.loss_backward(criterion, logits, labels, 0.5F, dlogits, loss);
      const Score score = bench.backend.read(total);
      return {{"dlogits", bench.get(dlogits)},
              {"loss", bench.get(loss, 1)},
              {"test loss", {static_cast<float>(score.loss_sum)}},
              {"correct", {static_cast<float>(score.correct)}}};
    });
  };
  for_each_shape([&](Shape shape) {
    for (const Criterion criterion : kCriteria) check(shape, criterion, 3);
    check(shape, {}, 500);  // exp(500) overflows
  });
  // More rows than a GPU's grid takes at once.
  for (const float spread : {3.0F, 500.0F}) check({8300, 1, 3}, {}, spread);
}

TEST_P(Operations, ScoreTakesTheFirstOfEqualLogits) {
  Bench bench(*backend_);
  const Matrix logits = bench.matrix(3, 40, /*bound=*/0);
  Score* total = bench.put<Score>({{}});
  backend_->score({}, logits, bench.put<int32_t>({0, 39, 0}), total);
  EXPECT_EQ(backend_->read(total).correct, 2);
  EXPECT_NEAR(backend_->read(total).loss_sum, 3 * std::log(40), 1e-5);
}

TEST_P(Operations, NanPassesThroughReluIntoTheLoss) {
  for (const float bad : {NAN, INFINITY}) {
    Bench bench(*backend_);
    const LinearParams layer = bench.layer(20, 19, /*relu=*/true);
    backend_->upload(layer.bias.data + 17, &bad, sizeof bad);
    const Matrix y = bench.matrix(2, 19);
    backend_->linear_forward(layer, bench.matrix(2, 20), y);
    for (const Criterion criterion : kCriteria) {
      float* loss = bench.put<float>({0});
      backend_->loss_backward(criterion, y, bench.put<int32_t>({0, 1}), 1, bench.matrix(2, 19),
                              loss);
      EXPECT_FALSE(std::isfinite(backend_->read(loss))) << bad;
    }
  }
}

TEST_P(Operations, FusedClassifierEqualsItsParts) {
  for_each_shape([&](Shape shape) {
    for (const GradientSink::Mode mode : kModes) {
      expect_plain_results(shape.rows + shape.in, [&](Bench& bench) {
        Backend& backend = bench.backend;
        const Batch batch = bench.batch(shape.rows, shape.in, shape.out);
        const LinearParams layer = bench.layer(shape.in, shape.out, /*relu=*/false);
        const Matrix dy = bench.matrix(shape.rows, shape.out);
        int32_t* labels = bench.put(std::vector<int32_t>(shape.rows));
        float* loss = bench.put<float>({2});
        const Criterion criterion = criterion_for(shape, mode);
        const GradientSink sink{mode, batch.state};
        if (!backend.fused_classifier(criterion, batch, layer, dy, labels, 0.125F, sink, loss)) {
          const Matrix x = bench.matrix(shape.rows, shape.in);
          backend.gather(batch, x, labels);
          head_by_parts(bench, criterion, layer, x, labels, /*dx=*/{}, sink, loss);
        }
        Results results = arrays_of(bench, layer);
        results["loss"] = bench.get(loss, 1);
        return results;
      });
    }
  });
}

TEST_P(Operations, FusedHeadEqualsItsParts) {
  const auto check = [&](Shape shape) {
    for (const GradientSink::Mode mode : kModes) {
      expect_plain_results(shape.rows + shape.in, [&](Bench& bench) {
        const LinearParams layer = bench.layer(shape.in, shape.out, /*relu=*/false);
        const Matrix x = bench.matrix(shape.rows, shape.in);
        const Matrix dx = bench.matrix(shape.rows, shape.in);
        const Matrix dy = bench.matrix(shape.rows, shape.out);
        const int32_t* labels = bench.labels(shape.rows, shape.out);
        float* loss = bench.put<float>({2});
        const Criterion criterion = criterion_for(shape, mode);
        const GradientSink sink{mode, bench.batch(0, 1, 1).state};
        if (!bench.backend.fused_head(criterion, layer, x, labels, 0.125F, dy, dx, sink, loss)) {
          head_by_parts(bench, criterion, layer, x, labels, dx, sink, loss);
        }
        Results results = arrays_of(bench, layer);
        results["dx"] = bench.get(dx);
        results["loss"] = bench.get(loss, 1);
        return results;
      });
    }
  };
  for_each_shape(check);
  // More rows than a GPU's grid takes at once, and either side of the most classes that it fuses.
  for (const Shape shape : {Shape{2200, 2, 3}, {9, 2, 256}, {9, 2, 257}}) check(shape);
}

TEST_P(Operations, ARecordedStepFollowsWhatChangesInMemory) {
  expect_plain_results(40, [&](Bench& bench) {
    Backend& backend = bench.backend;
    Batch batch = bench.batch(80, 21, 5);
    const Schedule schedule{Schedule::cosine, 0.1, 0.01, /*warmup_steps=*/2, /*total_steps=*/24};
    StepState* state = bench.put<StepState>({{.lr = 0.05F}});
    batch.state = state;
    batch.rows = 3;
    const LinearParams layer = bench.layer(21, 5, /*relu=*/false);
    const Matrix x = bench.matrix(3, 21);
    const Matrix y = bench.matrix(3, 5);
    const Matrix weights = bench.matrix(4, 13);
    const UpdateArrays arrays{weights.data, bench.matrix(4, 13).data, bench.matrix(4, 13, 0).data,
                              bench.matrix(4, 13, 0).data, weights.size()};
    int32_t* labels = bench.put<int32_t>({0, 0, 0});
    float* loss = bench.put<float>({0});
    const std::function<void(int64_t)> replay = backend.record([&] {
      backend.gather(batch, x, labels);
      backend.linear_forward(layer, x, y);
      backend.dropout({.probability = 0.25F}, batch, y);
      backend.loss_backward({}, y, labels, 1, y, loss);
      backend.linear_backward(layer, x, y, y, /*dx=*/{}, {GradientSink::descend, state});
      backend.update({.kind = UpdateRule::adam}, arrays, state);
      backend.advance(schedule, state, 9, loss);
    });
    for (const int steps : {0, 2, 1, 21}) replay(steps);  // the last fills a GPU's longer graph
    EXPECT_EQ(backend.read(state).step, 24);
    Results results = arrays_of(bench, layer);
    results["Adam's weights"] = bench.get(weights);
    results["loss"] = {static_cast<float>(backend.read(state).loss_sum)};
    return results;
  });
}

TEST_P(Operations, Update) {
  const UpdateRule rules[]{
      {.kind = UpdateRule::sgd},
      {.kind = UpdateRule::sgd, .momentum = 0.9F, .weight_decay = 0.1F},
      {.kind = UpdateRule::sgd, .momentum = 0.9F, .weight_decay = 0.1F, .nesterov = true},
      {.kind = UpdateRule::adam, .beta1 = 0, .beta2 = 0.5, .eps = 0.1F},
      {.kind = UpdateRule::adam, .weight_decay = 0.1F},
      {.kind = UpdateRule::adamw, .weight_decay = 0.1F}};
  for (const UpdateRule& rule : rules) {
    for (const int rows : {4, 6300}) {
      expect_plain_results(3, [&](Bench& bench) -> Results {
        const Matrix weights = bench.matrix(rows, 13);
        const Matrix first = bench.matrix(rows, 13, /*bound=*/0);
        const Matrix second = bench.matrix(rows, 13, /*bound=*/0);
        for (int64_t step = 0; step < 3; ++step) {
          const Matrix gradients = bench.matrix(rows, 13);
          bench.backend.update(
              rule, {weights.data, gradients.data, first.data, second.data, first.size()},
              bench.put<StepState>({{.step = step, .lr = 0.001F}}));
        }
        return {{"weights", bench.get(weights)}, {"m", bench.get(first)}, {"v", bench.get(second)}};
      });
    }
  }
}

TEST_P(Operations, AdvanceCountsTheStepTakesItsLossAndFollowsTheSchedule) {
  Bench bench(*backend_);
  StepState* state = bench.put<StepState>({{.step = 7, .loss_sum = 10, .position = 64, .lr = 1}});
  float* loss = bench.put<float>({2.5F});
  backend_->advance({.lr = 2, .warmup_steps = 12}, state, 4, loss);
  EXPECT_THAT(backend_->read(state), testing::FieldsAre(8, 12.5, 68, 1.5, 0.625));
  EXPECT_EQ(backend_->read(loss), 0);
}

}  // namespace
}  // namespace ddp
