// Each operation of a backend against the plain loops. layers_test.cpp checks those by calculus,
// and program/golden_test.cpp against PyTorch.
#include <cfloat>

#include "cuda/head.h"
#include "engine/cpu/fusions.h"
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

enum Mode { kOverwrite, kAccumulate, kFusedSgd };
constexpr Mode kModes[]{kOverwrite, kAccumulate, kFusedSgd};

constexpr Criterion kCriteria[]{{}, {Criterion::cross_entropy, 0.25F}, {Criterion::mse}};

// Pairs the criteria with the modes in another way for each shape, since all pairs take too long.
Criterion criterion_for(Shape shape, Mode mode) { return kCriteria[(shape.rows + mode) % 3]; }

template <class Check>
void for_each_shape(const Check& check) {
  for (const Shape& shape : kShapes) {
    SCOPED_TRACE(fmt::format("{} rows, {} -> {}", shape.rows, shape.in, shape.out));
    check(shape);
  }
}

Linear random_linear(Fixture& fixture, Shape shape, bool relu = false) {
  const auto [rows, in, out] = shape;
  return {fixture.tensor({rows, in}),
          fixture.tensor({out, in}, 1 / std::sqrt(static_cast<float>(in))),
          fixture.tensor({out}),
          fixture.tensor({rows, out}),
          {.activation = relu ? Epilogue::relu : Epilogue::none}};
}

LinearBackward backward_of(Fixture& fixture, const Linear& layer, Mode mode, bool has_dx) {
  const auto gradient = [&](Tensor of) {
    return Gradient{mode == kFusedSgd ? of : fixture.like(of), mode != kOverwrite};
  };
  return {layer.x,
          layer.weight,
          layer.bias,
          fixture.like(layer.y),
          gradient(layer.weight),
          gradient(layer.bias),
          has_dx ? fixture.like(layer.x) : Tensor(),
          layer.epilogue.activation == Epilogue::relu ? layer.y : Tensor(),
          mode == kFusedSgd,
          fixture.batch(0)};
}

using cuda::Head;

Head random_head(Fixture& fixture, Shape shape, Mode mode, bool has_dx) {
  const Linear forward = random_linear(fixture, shape);
  const LinearBackward backward = backward_of(fixture, forward, mode, has_dx);
  const Loss loss{backward.batch,
                  criterion_for(shape, mode),
                  /*weight=*/0.5F,
                  forward.y,
                  fixture.labels(shape.rows, shape.out),
                  fixture.tensor({1}),
                  backward.dy};
  return {forward, loss, backward};
}

std::map<std::string, std::vector<float>> arrays_of(Fixture& fixture, const LinearBackward& layer,
                                                    Tensor loss = {}) {
  return {{"weight", fixture.get(layer.weight)},   {"bias", fixture.get(layer.bias)},
          {"dweight", fixture.get(layer.dweight)}, {"dbias", fixture.get(layer.dbias)},
          {"dx", fixture.get(layer.dx)},           {"loss", fixture.get(loss)}};
}

// As the optimizer sees the array of all parameters.
Tensor random_blocks(Fixture& fixture, int count, float bound = 1) {
  return fixture.like(matrix_at(nullptr, count, kParameterBlock, kParameterBlock), bound);
}

FOR_EVERY_BACKEND(Operations);

TEST_P(Operations, MemoryIsZeroedAndAligned) {
  const auto memory = backend_->make<int32_t>(1001);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.get()) % 256, 0);
  EXPECT_THAT(Fixture(*backend_).get(memory.get(), 1001), testing::Each(0));
}

TEST_P(Operations, GatherFollowsTheOrderAndNormalises) {
  Fixture fixture(*backend_);
  const Samples samples{.inputs = fixture.put<uint8_t>({0, 1, 10, 11, 20, 21, 30, 255}),
                        .labels = fixture.put<int32_t>({4, 5, 6, 7}),
                        .order = fixture.put<int32_t>({3, 2, 1, 0}),
                        .slots = fixture.put<int32_t>({2, 3, 0, 1}),
                        .count = 4,
                        .features = 2,
                        .affine = fixture.put<Affine>({{0.5F, -1}})};
  const MicroBatch batch{samples, fixture.put<StepState>({{}}), /*first=*/1, /*stride=*/2, 2};
  const Gather gather{batch, {1, 1, 2}, {}, fixture.tensor({2, 2}), fixture.labels(2, 1)};
  backend_->run(gather);
  EXPECT_THAT(fixture.get(gather.x[0], 2), testing::ElementsAre(14, 126.5));
  EXPECT_THAT(fixture.get(gather.x[1], 2), testing::ElementsAre(4, 4.5));
  EXPECT_THAT(fixture.get(gather.labels), testing::ElementsAre(6, 4));
}

TEST_P(Operations, Gather) {
  const auto check = [&](Shape shape) {
    expect_plain_results(1, [&](Fixture& fixture) -> Results {
      const ImageShape image{1, 1, shape.in};
      const Gather gather{fixture.batch(shape.rows, image, shape.out),
                          image,
                          {},
                          fixture.tensor({shape.rows, shape.in}),
                          fixture.labels(shape.rows, 999)};
      fixture.run(gather, kOnCpu);
      return {{"x", fixture.get(gather.x)}, {"labels", fixture.get(gather.labels)}};
    });
  };
  for_each_shape(check);
  for (const int in : {1027, 3072}) check({2, in, 3});  // more than a GPU's block takes at once
}

TEST_P(Operations, LinearForward) {
  const auto check = [&](Shape shape) {
    for (const bool relu : {false, true}) {
      expect_plain_results(shape.in, [&](Fixture& fixture) -> Results {
        const Linear layer = random_linear(fixture, shape, relu);
        fixture.run(layer, kOnBoth);
        return {{"y", fixture.get(layer.y)}};
      });
    }
  };
  for_each_shape(check);
  // The sanitizers would take minutes over this, and see its kernel in the transformers' tests.
#ifndef __SANITIZE_ADDRESS__
  if (backend_->device() == "cpu") check({517, 1031, 509});  // large enough to pack the weights
#endif
}

TEST_P(Operations, LinearBackward) {
  const auto check = [&](Shape shape) {
    for (const Mode mode : kModes) {
      for (const bool relu : {false, true}) {
        expect_plain_results(std::max(shape.rows, shape.out), [&](Fixture& fixture) {
          const LinearBackward layer =
              backward_of(fixture, random_linear(fixture, shape, relu), mode, true);
          fixture.run(layer, kOnBoth);
          return arrays_of(fixture, layer);
        });
      }
    }
  };
  for_each_shape(check);
  for (const int out : {32, 40}) check({700, 2, out});  // a GPU's blocks share the rows
}

TEST_P(Operations, Dropout) {
  const auto check = [&](Shape shape) {
    expect_plain_results(0, [&](Fixture& fixture) -> Results {
      const Tensor x = fixture.tensor({shape.rows, shape.out});
      fixture.run(Dropout{{fixture.batch(shape.rows), 0.3F, /*seed=*/7, /*first_unit=*/5}, x, x},
                  kNowhere);
      return {{"x", fixture.get(x)}};
    });
  };
  for_each_shape(check);
  check({2, 1, 700});  // more than a GPU's block takes at once
}

TEST_P(Operations, DropoutTakesASamplesRowsAsOne) {
  Fixture fixture(*backend_);
  const MicroBatch batch = fixture.batch(2);
  const Tensor rows = fixture.tensor({2, 3, 16});
  const Tensor flat = fixture.holding({2, 48}, fixture.get(rows));
  for (const Tensor x : {rows, flat}) backend_->run(Dropout{{batch, 0.5F}, x, x});
  EXPECT_EQ(fixture.get(rows), fixture.get(flat));
}

TEST_P(Operations, TheUpdateClipsOnlyANormAboveTheLimit) {
  // The last has more gradients than a GPU's grid takes at once.
  for (const auto& [blocks, limit] : {std::pair(1, 0.5F), {75, 0.5F}, {75, 99}, {17000, 99}}) {
    Fixture fixture(*backend_);
    const Tensor gradients = random_blocks(fixture, blocks);
    std::vector<float> expected = fixture.get(gradients);
    double squares = 0;
    for (const double g : expected) squares += g * g;
    const double factor = std::min(1.0, limit / (std::sqrt(squares) + 1e-6));
    for (float& g : expected) g = static_cast<float>(-g * factor);
    const Update update{.rule = {.max_norm = limit},
                        .state = fixture.put(std::vector{StepState{.lr = 1}}),
                        .weights = fixture.like(gradients, 0),
                        .gradients = gradients,
                        .squared_norm = fixture.tensor({1})};
    fixture.run(SumSquares{gradients, update.squared_norm}, kOnBoth);
    fixture.run(update, kOnBoth);
    EXPECT_LE(largest_difference(fixture.get(update.weights), expected), 4 * FLT_EPSILON * factor)
        << blocks;
  }
}

TEST_P(Operations, LossAndScore) {
  const auto check = [&](Shape shape, Criterion criterion, float spread) {
    expect_plain_results(shape.rows + shape.out, [&](Fixture& fixture) -> Results {
      Loss loss{fixture.batch(0), criterion, /*weight=*/4,
                fixture.tensor({shape.rows, shape.out}, spread),
                fixture.labels(shape.rows, shape.out)};
      loss.batch.scores = fixture.put<Sums>({{1, 1}});
      fixture.run(loss, kNowhere);
      loss.total = fixture.tensor({1});
      loss.dlogits = fixture.like(loss.logits);
      fixture.run(loss, only_if(criterion.kind == Criterion::cross_entropy, kOnCpu));
      const Sums scores = fixture.backend.read(loss.batch.scores);
      return {{"dlogits", fixture.get(loss.dlogits)},
              {"loss", fixture.get(loss.total)},
              {"test loss", {static_cast<float>(scores.first)}},
              {"correct", {static_cast<float>(scores.second)}}};
    });
  };
  for_each_shape([&](Shape shape) {
    for (const Criterion criterion : kCriteria) check(shape, criterion, 3);
    check(shape, {}, 500);  // exp(500) overflows
  });
  // More rows than a GPU's grid takes at once.
  for (const float spread : {3.0F, 500.0F}) check({8300, 1, 3}, {}, spread);
}

TEST_P(Operations, ALossOfOneRowASampleWeighsThemAndLeavesSomeOut) {
  for (const bool weighs : {false, true}) {
    expect_plain_results(5, [&](Fixture& fixture) -> Results {
      const Tensor logits = fixture.tensor({3, 5});
      const Loss loss{
          .logits = logits,
          .labels = {fixture.put<int32_t>({4, weighs ? 1 : -1, 0}), {3, 1}, Tensor::i32},
          .total = fixture.tensor({1}),
          .dlogits = fixture.like(logits),
          .sample_weights = weighs ? fixture.tensor({3, 1}) : Tensor()};
      fixture.backend.run(loss);
      return {{"dlogits", fixture.get(loss.dlogits)}, {"loss", fixture.get(loss.total)}};
    });
  }
}

TEST_P(Operations, ALabelForEachTokenNeedsNoThirdDimension) {
  Fixture fixture(*backend_);
  const Tensor logits = fixture.tensor({2, 3, 4});
  int32_t* labels = fixture.put<int32_t>({0, 1, 2, 3, 2, 1});
  const auto gradient_with = [&](Tensor shaped) {
    const Loss loss{.logits = logits,
                    .labels = shaped,
                    .total = fixture.tensor({1}),
                    .dlogits = fixture.like(logits)};
    backend_->run(loss);
    return fixture.get(loss.dlogits);
  };
  EXPECT_EQ(gradient_with({labels, {2, 3}, Tensor::i32}),
            gradient_with({labels, {2, 3, 1}, Tensor::i32}));
}

TEST_P(Operations, ScoreTakesTheFirstOfEqualLogits) {
  Fixture fixture(*backend_);
  Sums* scores = fixture.put<Sums>({{}});
  backend_->run(Loss{{.samples = {}, .scores = scores},
                     {},
                     /*weight=*/1,
                     fixture.tensor({3, 40}, /*bound=*/0),
                     {fixture.put<int32_t>({0, 39, 0}), {3, 1}, Tensor::i32}});
  EXPECT_EQ(backend_->read(scores).second, 2);
  EXPECT_NEAR(backend_->read(scores).first, 3 * std::log(40), 1e-5);
}

TEST_P(Operations, TopKCountsALabelThatFewerThanKAreAheadOf) {
  Fixture fixture(*backend_);
  std::vector<float> logits(4 * 40);
  for (int r = 0; r < 4; ++r) logits[40 * r + 7] = logits[40 * r + 39] = 1;
  Sums* scores = fixture.put<Sums>({{}, {}});
  backend_->run(TopK{{.samples = {}, .scores = scores},
                     /*k=*/5,
                     /*score=*/1,
                     fixture.holding({4, 40}, logits),
                     {fixture.put<int32_t>({39, 2, 3, 38}), {4, 1}, Tensor::i32}});
  EXPECT_EQ(backend_->read(scores + 1).second, 2);
}

TEST_P(Operations, ASoftTargetIsTheMeanOfItsLabels) {
  Fixture fixture(*backend_);
  const Tensor logits = fixture.tensor({2, 3});
  const auto result = [&](Tensor labels, float smoothing) {
    const Loss loss{{},
                    {.smoothing = smoothing},
                    1,
                    logits,
                    labels,
                    fixture.tensor({1}, 0),
                    fixture.like(logits)};
    backend_->run(loss);
    std::vector<float> all = fixture.get(loss.dlogits);
    all.push_back(backend_->read(loss.total[0]));
    return all;
  };
  EXPECT_LE(
      largest_difference(result(fixture.holding({2, 3}, {0.1F, 0.8F, 0.1F, 0.1F, 0.1F, 0.8F}), 0),
                         result({fixture.put<int32_t>({1, 2}), {2, 1}, Tensor::i32}, 0.3F)),
      1e-6);
}

TEST_P(Operations, NanPassesThroughReluIntoTheLoss) {
  for (const float bad : {NAN, INFINITY}) {
    Fixture fixture(*backend_);
    const Linear layer = random_linear(fixture, {2, 20, 19}, /*relu=*/true);
    backend_->upload(layer.bias[0] + 17, &bad, sizeof bad);
    backend_->run(layer);
    backend_->run(Activation<Relu>{layer.y, layer.y});
    for (const Criterion criterion : kCriteria) {
      const Tensor total = fixture.tensor({1});
      backend_->run(
          Loss{{}, criterion, 1, layer.y, fixture.labels(2, 2), total, fixture.like(layer.y)});
      EXPECT_FALSE(std::isfinite(backend_->read(total[0]))) << bad;
    }
  }
}

// Only the backend that makes a fusion runs it, and the others run its parts.
void run_fusion(Fixture& fixture, const Op& fusion, Tuned maker, const Ops& parts) {
  if (fixture.is_among(maker)) return fixture.run(fusion, maker);
  for (const Op& part : parts) fixture.backend.run(part);
}

TEST_P(Operations, FusedClassifierEqualsItsParts) {
  for_each_shape([&](Shape shape) {
    for (const Mode mode : kModes) {
      // The CPU's rewrite makes no other.
      if (shape.in % 16 != 0 || shape.out == 1 || criterion_for(shape, mode).kind == Criterion::mse)
        continue;
      expect_plain_results(shape.rows + shape.in, [&](Fixture& fixture) {
        const ImageShape image{1, 1, shape.in};
        const Head head = random_head(fixture, shape, mode, /*has_dx=*/false);
        const Gather gather{fixture.batch(shape.rows, image, shape.out),
                            image,
                            {},
                            head.forward.x,
                            head.loss.labels};
        run_fusion(fixture, LinearClassifier{gather, head.forward, head.loss, head.backward},
                   kOnCpu, {gather, head.forward, head.loss, head.backward});
        return arrays_of(fixture, head.backward, head.loss.total);
      });
    }
  });
}

TEST_P(Operations, FusedHeadEqualsItsParts) {
  const auto check = [&](Shape shape) {
    for (const Mode mode : kModes) {
      expect_plain_results(shape.rows + shape.in, [&](Fixture& fixture) {
        const Head head = random_head(fixture, shape, mode, /*has_dx=*/true);
        run_fusion(fixture, head, kOnGpu, {head.forward, head.loss, head.backward});
        return arrays_of(fixture, head.backward, head.loss.total);
      });
    }
  };
  for_each_shape(check);
  // More rows than a GPU's grid takes at once, and the most classes that it fuses.
  for (const Shape shape : {Shape{2200, 2, 3}, {9, 2, 256}}) check(shape);
}

TEST_P(Operations, ARecordedStepFollowsWhatChangesInMemory) {
  expect_plain_results(40, [&](Fixture& fixture) {
    Backend& backend = fixture.backend;
    const Schedule schedule{Schedule::cosine, 0.1, 0.01, /*warmup_steps=*/2, /*total_steps=*/24};
    StepState* state = fixture.put<StepState>({{.lr = 0.05F}});
    const MicroBatch batch{fixture.batch(80, {1, 3, 7}, 5).samples, state, /*first=*/1,
                           /*stride=*/3, 3};
    const Linear layer = random_linear(fixture, {3, 21, 5});
    LinearBackward backward = backward_of(fixture, layer, kFusedSgd, /*has_dx=*/false);
    backward.batch = batch;
    const Tensor labels = fixture.labels(3, 1);
    const Tensor loss = fixture.tensor({1}, /*bound=*/0);
    const Update update{{.kind = UpdateRule::adam},   state,
                        random_blocks(fixture, 1),    random_blocks(fixture, 1),
                        random_blocks(fixture, 1, 0), random_blocks(fixture, 1, 0)};
    const Ops ops{Gather{batch, {1, 3, 7}, {}, layer.x, labels},
                  layer,
                  Dropout{{batch, 0.25F}, layer.y, layer.y},
                  Loss{batch, {}, 1, layer.y, labels, loss, backward.dy},
                  backward,
                  update,
                  Advance{schedule, state, {.global_size = 9}, loss}};
    const std::function<void(int64_t)> replay = backend.record([&] {
      for (const Op& op : ops) backend.run(op);
    });
    for (const int steps : {0, 2, 1, 21}) replay(steps);  // the last fills a GPU's longer graph
    EXPECT_EQ(backend.read(state).step, 24);
    Results results = arrays_of(fixture, backward);
    results["Adam's weights"] = fixture.get(update.weights);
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
    for (const int blocks : {1, 1575}) {
      expect_plain_results(3, [&](Fixture& fixture) -> Results {
        const Tensor weights = random_blocks(fixture, blocks);
        const Tensor first = fixture.like(weights, /*bound=*/0);
        const Tensor second = fixture.like(weights, /*bound=*/0);
        const Tensor average = fixture.like(weights);
        std::vector<uint8_t> exempt(blocks);
        for (int i = 1; i < blocks; i += 3) exempt[i] = 1;
        for (int64_t step = 0; step < 3; ++step) {
          Update update{rule,
                        fixture.put<StepState>({{.step = step, .lr = 0.001F}}),
                        weights,
                        fixture.like(weights),
                        first,
                        second,
                        step == 0 ? Tensor() : Tensor(fixture.put(exempt), {blocks}, Tensor::u8)};
          if (step == 2) update.average = average;
          update.average_rate = 0.25F;
          fixture.run(update, kOnBoth);
        }
        return {{"weights", fixture.get(weights)},
                {"average", fixture.get(average)},
                {"m", fixture.get(first)},
                {"v", fixture.get(second)}};
      });
    }
  }
}

TEST_P(Operations, AdvanceCountsTheStepTakesItsLossAndFollowsTheSchedule) {
  Fixture fixture(*backend_);
  StepState* state = fixture.put<StepState>({{.step = 7, .loss_sum = 10, .position = 64, .lr = 1}});
  float* loss = fixture.put<float>({2.5F});
  backend_->run(Advance{{.lr = 2, .warmup_steps = 12}, state, {.global_size = 4}, {loss, {1}}});
  EXPECT_THAT(backend_->read(state),
              testing::FieldsAre(8, 12.5, 68, 1.5, 0.625, testing::Each(0), testing::Each(0)));
  EXPECT_EQ(backend_->read(loss), 0);

  float* terms = fixture.put<float>({7, 1, 6});
  backend_->run(Advance{{}, state, {.global_size = 2}, {terms, {3}}});
  EXPECT_THAT(backend_->read(state).step_terms, testing::ElementsAre(0.5, 3, 0, 0));
  EXPECT_THAT(backend_->read(state).term_sums, testing::ElementsAre(1, 6, 0, 0));
}

}  // namespace
}  // namespace ddp
