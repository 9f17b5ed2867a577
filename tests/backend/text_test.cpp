// The operations of text models. program/text_test.cpp and system/bert.py cover the gather.
#include "engine/nn/text.h"

#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(TextOperations);

Tensor integers(Bench& bench, std::initializer_list<int> shape,
                const std::vector<int32_t>& values) {
  return {bench.put(values), shape, Tensor::i32};
}

TEST_P(TextOperations, AnEmbeddingsGradientIsTheSumOverItsTokens) {
  // 3 and 67 are one worker's. A table of two rows goes another way.
  for (const auto& ids : {std::vector{3, 67, 3, 0, 69, 3}, {1, 0, 1, 1, 0, 1}}) {
    for (const bool accumulate : {false, true}) {
      Bench bench(*backend_);
      const int rows = std::ranges::max(ids) + 1;
      const int padding_id = rows == 2 ? -1 : 0;
      const Tensor table = bench.tensor({rows, 150});
      const Tensor y = bench.tensor({2, 3, 150});
      const Tensor dy = bench.like(y);
      const Tensor dtable = bench.like(table);
      std::vector<float> expected =
          accumulate ? bench.get(dtable) : std::vector<float>(dtable.size());
      const Tensor tokens = integers(bench, {2, 3}, ids);
      bench.run(Embedding{table, tokens, y}, kNowhere);
      bench.run(EmbeddingBackward{tokens, dy, {dtable, accumulate}, padding_id}, kNowhere);
      for (int r = 0; r < 6; ++r) {
        EXPECT_EQ(bench.get(y[r], 150), bench.get(table[ids[r]], 150));
        for (int at = ids[r] * table.stride;
             const float term : bench.get(dy[r], ids[r] == padding_id ? 0 : 150))
          expected[at++] += term;
      }
      EXPECT_LE(largest_difference(bench.get(dtable), expected), 1e-6);
    }
  }
}

TEST_P(TextOperations, MaskedTokensGoToSlotsAndBack) {
  Bench bench(*backend_);
  const ListMasked list{integers(bench, {2, 4}, {-100, 7, -100, 0, -100, -100, 5, -100}),
                        integers(bench, {2, 4}, std::vector(8, 9)),
                        integers(bench, {2, 2}, std::vector(4, 9)),
                        integers(bench, {2, 2, 1}, std::vector(4, 9))};
  bench.run(list, kNowhere);
  EXPECT_THAT(bench.get(list.slot_labels.as<int32_t>(), 4), testing::ElementsAre(7, 0, 5, -1));
  const Tensor x = bench.holding({nullptr, {2, 4, 1}}, {1, 2, 3, 4, 5, 6, 7, 8});
  const Tensor slots = bench.tensor({2, 2, 1});
  const Tensor back = bench.like(x);
  bench.run(SelectTokens{x, list.token_of, slots}, kNowhere);
  bench.run(SelectTokens{slots, list.slot_of, back}, kNowhere);
  EXPECT_EQ(bench.get(slots), bench.get(bench.holding(slots, {2, 4, 7, 0})));
  EXPECT_EQ(bench.get(back), bench.get(bench.holding(back, {0, 2, 0, 4, 0, 0, 7, 0})));
}

TEST_P(TextOperations, TheLossWeighsSamplesAndLeavesOutRowsWithoutALabel) {
  for (const int classes : {5, 1000}) {
    expect_plain_results(classes, [&](Bench& bench) {
      const Tensor logits = bench.tensor({2, 3, classes}, 6);
      Loss loss{bench.batch(2),
                {},
                0.5F,
                logits,
                integers(bench, {2, 3, 1}, {4, -1, 0, 2, 2, -1}),
                bench.tensor({2}, 0),
                bench.like(logits)};
      loss.sample_weights = bench.holding({nullptr, {2, 1}}, {0.25F, 2});
      bench.run(loss, kOnCpu);
      EXPECT_THAT(bench.get(loss.dlogits[1], classes), testing::Each(0));
      Results results{{"total", bench.get(loss.total)}, {"dlogits", bench.get(loss.dlogits)}};
      EXPECT_EQ(results["total"][0], results["total"][1]);

      // An evaluation, in which one answer is right.
      const float high = 50;
      bench.backend.upload(logits[3] + 2, &high, sizeof high);
      loss.total = loss.dlogits = {};
      loss.batch.scores = bench.put(std::vector<Sums>(2));
      bench.run(loss, kOnCpu);
      bench.run(CountLabels{loss.batch, 1, loss.labels}, kNowhere);
      const std::vector<Sums> scores = bench.get(loss.batch.scores, 2);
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
