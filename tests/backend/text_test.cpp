// The operations of text models. program/text_test.cpp and system/bert.py cover the gather.
#include "app/ops/text.h"

#include "engine/nn/transformer.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(TextOperations);

Tensor integers(Fixture& fixture, std::initializer_list<int> shape,
                const std::vector<int32_t>& values) {
  return {fixture.put(values), shape, Tensor::i32};
}

TEST_P(TextOperations, AnEmbeddingsGradientIsTheSumOverItsTokens) {
  // 3 and 67 are one worker's. A table of two rows goes another way.
  for (const auto& ids : {std::vector{3, 67, 3, 0, 69, 3}, {1, 0, 1, 1, 0, 1}}) {
    for (const bool accumulate : {false, true}) {
      Fixture fixture(*backend_);
      const int rows = std::ranges::max(ids) + 1;
      const int padding_id = rows == 2 ? -1 : 0;
      const Tensor table = fixture.tensor({rows, 150});
      const Tensor y = fixture.tensor({2, 3, 150});
      const Tensor dy = fixture.like(y);
      const Tensor dtable = fixture.like(table);
      std::vector<float> expected =
          accumulate ? fixture.get(dtable) : std::vector<float>(dtable.size());
      const Tensor tokens = integers(fixture, {2, 3}, ids);
      fixture.run(Embedding{table, tokens, y}, kNowhere);
      fixture.run(EmbeddingBackward{tokens, dy, {dtable, accumulate}, padding_id},
                  only_if(rows > 2, kOnGpu));
      for (int r = 0; r < 6; ++r) {
        EXPECT_EQ(fixture.get(y[r], 150), fixture.get(table[ids[r]], 150));
        for (int at = ids[r] * table.stride;
             const float term : fixture.get(dy[r], ids[r] == padding_id ? 0 : 150))
          expected[at++] += term;
      }
      EXPECT_LE(largest_difference(fixture.get(dtable), expected), 1e-6);
    }
  }
}

// A GPU adds up an id's tokens in pieces of 32, and sorts 8,192 at a time.
TEST_P(TextOperations, AnEmbeddingsGradientWhereSomeIdsAreFrequent) {
  for (const int tokens : {400, 8300}) {
    std::vector<int32_t> ids(tokens);
    for (int t = 0; t < tokens; ++t)
      ids[t] = t % 2 == 0     ? 5
               : t < 66       ? 2
               : t < 130      ? 1
               : t % 9 == 0   ? 3
               : tokens > 400 ? 0
                              : t % 40;
    expect_plain_results(tokens, [&](Fixture& fixture) -> Results {
      const Gradient dtable{fixture.tensor({40, 12}), /*accumulate=*/true};
      fixture.run(EmbeddingBackward{integers(fixture, {1, tokens}, ids),
                                    fixture.tensor({1, tokens, 12}), dtable, /*padding_id=*/0},
                  kOnGpu);
      return {{"dtable", fixture.get(dtable)}};
    });
  }
}

TEST_P(TextOperations, TheLossOverManyClassesWithSmoothingOrSoftLabels) {
  // The last takes a GPU's block two rounds of loads.
  for (const auto& [classes, is_soft] : {std::pair(259, false), {1001, true}, {33001, false}}) {
    expect_plain_results(
        classes, [&, classes = classes, is_soft = is_soft](Fixture& fixture) -> Results {
          const Tensor logits = fixture.tensor({2, classes}, 9);
          const SoftLabels soft{fixture.like(logits, 4), fixture.like(logits)};
          fixture.run(soft, kNowhere);
          const Loss loss{
              .batch = fixture.batch(2),
              .criterion = {.smoothing = 0.1F},
              .weight = 8,
              .logits = logits,
              .labels = is_soft ? soft.labels : integers(fixture, {2, 1}, {classes - 1, 7}),
              .total = fixture.tensor({1}),
              .dlogits = fixture.like(logits)};
          fixture.run(loss, is_soft ? kOnGpu : kOnBoth);
          return {{"total", fixture.get(loss.total)}, {"dlogits", fixture.get(loss.dlogits)}};
        });
  }
}

TEST_P(TextOperations, TokensArePackedAndTheFirstAndTheMaskedOnesSelected) {
  using testing::ElementsAre;
  Fixture fixture(*backend_);
  const auto column = [&](int rows) { return integers(fixture, {rows, 1}, std::vector(rows, 9)); };
  // Two samples of at most four tokens, in six rows.
  const PackTokens packing{4, integers(fixture, {2, 1}, {2, 3}), column(2), column(6), column(6)};
  fixture.run(packing, kNowhere);
  EXPECT_THAT(fixture.get(packing.offsets), ElementsAre(0, 2));
  EXPECT_THAT(fixture.get(packing.origins), ElementsAre(0, 1, 4, 5, 6, -1));
  EXPECT_THAT(fixture.get(packing.positions), ElementsAre(0, 1, 0, 1, 2, 0));
  const PackIds ids{integers(fixture, {2, 4}, {1, 2, 3, 4, 5, 6, 7, 8}), packing.origins,
                    column(6)};
  fixture.run(ids, kNowhere);
  EXPECT_THAT(fixture.get(ids.packed), ElementsAre(1, 2, 5, 6, 7, 0));

  const std::vector<int32_t> records{
      2, 0, 0, 1, 4, /*ids*/ 0, 0, 0, 0, /*labels*/ -100, 7,    -100, -100,
      3, 0, 0, 1, 4, /*ids*/ 0, 0, 0, 0, /*labels*/ -100, -100, 0,    -100};
  const MicroBatch batch{.samples = {.inputs = reinterpret_cast<uint8_t*>(fixture.put(records)),
                                     .slots = fixture.put<int32_t>({0, 1}),
                                     .features = 13 * sizeof(int32_t)},
                         .state = fixture.put(std::vector{StepState()}),
                         .size = 2,
                         .global_size = 2};
  const ListMasked list{batch,     4,         packing.offsets, column(6),
                        column(5), column(5), column(3),       fixture.tensor({3, 1})};
  fixture.run(list, kNowhere);
  EXPECT_THAT(fixture.get(list.origins), ElementsAre(0, 4, 1, 6, -1));
  EXPECT_THAT(fixture.get(list.labels), ElementsAre(7, 0, -1));
  EXPECT_THAT(fixture.get(list.weights[1], 1), ElementsAre(0.5));

  const Tensor x = fixture.holding({6, 1, 1}, {1, 2, 3, 4, 5, 6});
  const Tensor selected = fixture.tensor({5, 1, 1});
  const Tensor masked = fixture.tensor({3, 1, 1});
  fixture.run(SelectRows{x, list.row_of, selected}, kNowhere);
  fixture.run(CopyRows{/*are_last=*/true, selected, masked}, kNowhere);
  fixture.run(SelectRows{selected, list.slot_of, x}, kNowhere);
  EXPECT_EQ(fixture.get(masked), fixture.get(fixture.holding(masked, {2, 5, 0})));
  EXPECT_EQ(fixture.get(x), fixture.get(fixture.holding(x, {1, 2, 3, 0, 5, 0})));
}

TEST_P(TextOperations, TheLossWeighsSamplesAndLeavesOutRowsWithoutALabel) {
  for (const int classes : {5, 1000}) {
    expect_plain_results(classes, [&](Fixture& fixture) {
      const Tensor logits = fixture.tensor({2, 3, classes}, 6);
      Loss loss{fixture.batch(2),
                {},
                0.5F,
                logits,
                integers(fixture, {2, 3, 1}, {4, -1, 0, 2, 2, -1}),
                fixture.tensor({2}, 0),
                fixture.like(logits)};
      loss.sample_weights = fixture.holding({2, 1}, {0.25F, 2});
      const Tuned where = classes > 256 ? kOnBoth : kOnCpu;
      fixture.run(loss, where);
      EXPECT_THAT(fixture.get(loss.dlogits[1], classes), testing::Each(0));
      Results results{{"total", fixture.get(loss.total)}, {"dlogits", fixture.get(loss.dlogits)}};
      EXPECT_EQ(results["total"][0], results["total"][1]);

      // An evaluation, in which one answer is right.
      const float high = 50;
      fixture.backend.upload(logits[3] + 2, &high, sizeof high);
      loss.total = loss.dlogits = {};
      loss.batch.scores = fixture.put(std::vector<Sums>(2));
      fixture.run(loss, where);
      fixture.run(CountLabels{loss.batch, 1, loss.labels}, kNowhere);
      const std::vector<Sums> scores = fixture.get(loss.batch.scores, 2);
      EXPECT_GE(scores[0].second, 0.5);
      EXPECT_EQ(scores[1].first, 4);
      results["scores"] = {static_cast<float>(scores[0].first),
                           static_cast<float>(scores[0].second)};
      return results;
    });
  }
}

TEST_P(TextOperations, ATableTiedToTheHeadAndATanh) {
  expect_right_gradients({1, 1, 1}, [](Variable x, Tensor labels) {
    const Tensor table = x.tape->parameter({"table", {3, 6}, {Init::normal, 0.5F}});
    const Variable y = tanh(linear("dense", first_token(embedding({labels, x.tape}, table)), 6));
    add_loss(linear(y, table, x.tape->parameter({"bias", {3}})), labels);
  });
}

}  // namespace
}  // namespace ddp
