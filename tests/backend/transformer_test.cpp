// The operations of transformers: their tuned forms against the plain ones, and their layers
// against finite differences.
#include "engine/nn/transformer.h"

#include "engine/ops/fusion.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(Transformer);

struct AttentionShape {
  int count, tokens, heads, size;
};

TEST_P(Transformer, AttentionIsThatOfPyTorch) {
  Bench bench(*backend_);
  // Of F.scaled_dot_product_attention, with the third key masked.
  const Tensor qkv = bench.holding({nullptr, {1, 3, 6}}, {1, 0, 1, 0, 1, 2,  //
                                                          0, 2, 0, 1, 3, 4,  //
                                                          1, 1, 9, 9, 9, 9});
  const Tensor scores = bench.tensor({1, 3, 3});
  const Tensor y = bench.tensor({1, 3, 2});
  const Tensor lengths(bench.put<int32_t>({2}), {1, 1}, Tensor::i32);
  bench.run(Attention{1, {{}, lengths}, {qkv, qkv, qkv, 2}, {scores, scores}, y}, kOnBoth);
  for (int r = 0; const float first : {1.6604769F, 2.6088594F, 2.0F}) {
    EXPECT_THAT(bench.get(y[r++], 2),
                testing::Pointwise(testing::FloatNear(1e-6), {first, first + 1}));
  }
}

TEST_P(Transformer, AttentionInTilesWithPaddingAndDropout) {
  // The third has several tiles of queries.
  for (const AttentionShape shape :
       {AttentionShape{3, 17, 2, 5}, {2, 50, 3, 32}, {1, 230, 1, 8}, {0, 4, 2, 4}}) {
    for (const bool is_bert : {false, true}) {
      SCOPED_TRACE(fmt::format("{} tokens, masked: {}", shape.tokens, is_bert));
      expect_plain_results(4 * shape.tokens, [&](Bench& bench) {
        const auto [count, tokens, heads, size] = shape;
        const int cols = heads * size;
        const auto three = [&bench, is_bert, cols, shape] {
          const auto one = [&](int width) {
            return bench.tensor({shape.count, shape.tokens, width}, 2);
          };
          const Tensor q = one(is_bert ? cols : 3 * cols);
          return is_bert ? Qkv{q, one(cols), one(cols)} : Qkv{q, q, q, cols};
        };
        AttentionMask mask;
        if (is_bert) {
          const Tensor lengths(bench.put<int32_t>({tokens - 3, 1, tokens}), {count, 1},
                               Tensor::i32);
          mask = {bench.batch(count), lengths, /*dropout=*/0.25F, /*seed=*/7, /*first_unit=*/11};
        }
        const Tensor scores = bench.tensor({count, tokens, tokens});
        const Tensor gradient = bench.like(scores);
        const Attention forward{
            heads, mask, three(), {scores, scores}, bench.tensor({count, tokens, cols})};
        const AttentionBackward backward{
            heads,  mask, forward.x, forward.scores, {gradient, gradient}, bench.like(forward.y),
            three()};
        bench.run(forward, kOnBoth);
        bench.run(backward, kOnBoth);
        return Results{{"y", bench.get(forward.y)},
                       {"dq", bench.get(backward.dx.q)},
                       {"dk", bench.get(backward.dx.k)},
                       {"dv", bench.get(backward.dx.v)}};
      });
    }
  }
}

TEST_P(Transformer, AttentionDropsItsShareOfEachRowAnew) {
  constexpr int kTokens = 64;
  Bench bench(*backend_);
  // Equal scores, and values that are the identity, make y the probabilities themselves.
  std::vector<float> identity(2 * kTokens * kTokens);
  for (int r = 0; r < 2 * kTokens; ++r) identity[r * kTokens + r % kTokens] = 1;
  const Tensor zeros = bench.tensor({2, kTokens, kTokens}, 0);
  const Tensor scores = bench.like(zeros);
  const Tensor y = bench.like(zeros);
  bench.run(Attention{1,
                      {bench.batch(2), {}, 0.25F},
                      {zeros, zeros, bench.holding(zeros, identity)},
                      {scores, scores},
                      y},
            kOnBoth);
  std::set<std::vector<float>> rows;
  int dropped = 0;
  for (int r = 0; r < 2 * kTokens; ++r) {
    const std::vector<float> row = *rows.insert(bench.get(y[r], kTokens)).first;
    dropped += static_cast<int>(std::ranges::count(row, 0));
    EXPECT_THAT(row, testing::Each(testing::AnyOf(0, testing::FloatEq(1 / 0.75F / kTokens))));
  }
  EXPECT_EQ(rows.size(), 2 * kTokens);
  EXPECT_NEAR(dropped / (2.0 * kTokens * kTokens), 0.25, 0.02);
}

TEST_P(Transformer, LinearLayersWithTheirNeighbours) {
  // Ragged; with several blocks of terms and of columns; and with no samples.
  for (const auto& size :
       {std::array{2, 7, 19, 70}, {1, 9, 400, 210}, {2, 200, 16, 5}, {0, 3, 8, 8}}) {
    for (const bool by_tanh : {false, true}) {
      SCOPED_TRACE(fmt::format("{}, tanh: {}", size, by_tanh));
      expect_plain_results(std::max({size[0] * size[1], size[2], size[3]}), [&](Bench& bench) {
        const auto [count, tokens, in, out] = size;
        const Tensor x = bench.tensor({count, tokens, in}, 4);
        const Tensor weight = bench.tensor({out, in}, 0.1F);
        const Tensor bias = by_tanh ? Tensor() : bench.tensor({out});
        const Tensor z = bench.tensor({count, tokens, out});
        const Tensor y = bench.like(z);
        const Tensor sum = bench.like(z);
        bench.run(LinearGelu{{x, weight, bias, z}, {z, y, {by_tanh}}}, kOnBoth);
        bench.run(LinearAdd{{x, weight, bias, sum}, {sum, bench.like(z), sum}}, kOnBoth);
        const LinearBackward layer{x,
                                   weight,
                                   bias,
                                   bench.like(z),
                                   {bench.like(weight), by_tanh},
                                   {bias ? bench.like(bias) : bias},
                                   bench.like(x)};
        bench.run(GeluLinearBackward{{by_tanh}, layer}, kOnBoth);
        return Results{{"z", bench.get(z)},
                       {"y", bench.get(y)},
                       {"sum", bench.get(sum)},
                       {"gelu(x)", bench.get(x)},
                       {"dx", bench.get(layer.dx)},
                       {"dweight", bench.get(layer.dweight)},
                       {"dbias", bench.get(layer.dbias)}};
      });
    }
  }
}

TEST_P(Transformer, GeluIsRightFarOutAndKeepsANan) {
  for (const bool by_tanh : {false, true}) {
    expect_plain_results(1, [&](Bench& bench) {
      const Tensor x = bench.tensor({20, 50}, 8);
      const Tensor y = bench.like(x);
      const Tensor dx = bench.like(x);
      bench.run(Activation<Gelu>{x, y, {by_tanh}}, kOnCpu);
      bench.run(ActivationBackward<Gelu>{x, dx, dx, {by_tanh}}, kOnCpu);
      return Results{{"y", bench.get(y)}, {"dx", bench.get(dx)}};
    });
    Bench bench(*backend_);
    const Tensor x = bench.holding({nullptr, {3}}, {NAN, 100, -100});
    bench.run(Activation<Gelu>{x, x, {by_tanh}}, kOnCpu);
    EXPECT_THAT(bench.get(x[0], 3),
                testing::ElementsAre(testing::IsNan(), 100, testing::FloatNear(0, 1e-15)));
  }
}

TEST_P(Transformer, LayerNormBesideAShortcut) {
  for (const int cols : {7, 44, 192}) {
    expect_plain_results(300, [&](Bench& bench) {
      const Tensor x = bench.tensor({3, 100, cols}, 3);
      const Tensor weight = bench.tensor({cols});
      const LayerNorm forward{
          x, weight, bench.like(weight), 1e-6F, bench.tensor({3, 1, 100, 2}), bench.like(x)};
      const LayerNormBackward backward{x,
                                       weight,
                                       forward.moments,
                                       bench.like(x),
                                       {bench.like(weight), true},
                                       {bench.like(weight)},
                                       bench.like(x)};
      const Tuned where = cols % 4 == 0 ? kOnBoth : kOnCpu;
      bench.run(forward, where);
      bench.run(LayerNormBackwardAdd{backward, {bench.like(x), backward.dx, backward.dx}}, where);
      return Results{{"y", bench.get(forward.y)},
                     {"dx", bench.get(backward.dx)},
                     {"dweight", bench.get(backward.dweight)},
                     {"dbias", bench.get(backward.dbias)}};
    });
  }
}

Variable small_block(Variable x) {
  const Variable y = attention({linear("qkv", layer_norm("norm1", x), 3 * x.cols())}, 2, {}, 0.2);
  x = x + drop_path(linear("proj", y, x.cols()), 0.3);
  return x + linear("fc2", gelu(linear("fc1", layer_norm("norm2", x), 10)), x.cols());
}

TEST_P(Transformer, ABlockOnPatchesWithAClassToken) {
  expect_right_gradients({2, 4, 6}, [](Variable x, Tensor labels) {
    x = prepend_token("token", patch_embedding("patches", linear("first", x, 3), 8, 2), {});
    x = add_positions(x, x.tape->parameter({"positions", {x.area() + 2, x.cols()}}));
    add_loss(linear("head", first_token(small_block(x)), 3), labels);
  });
}

TEST_P(Transformer, AGeluThatIsNotAllOfTheNextLayersInput) {
  expect_right_gradients({1, 2, 3}, [](Variable x, Tensor labels) {
    x = flatten(x);
    add_loss(linear("b", gelu(linear("a", x, 6), {.by_tanh = true}) + x, 3), labels);
  });
}

TEST_P(Transformer, DropPathTakesWholeSamples) {
  Bench bench(*backend_);
  const Tensor x = bench.holding({nullptr, {400, 2, 3}}, std::vector<float>(2400, 1));
  backend_->run(Dropout{bench.batch(400), 0.25F, 1, 0, x, x, /*whole_samples=*/true});
  const std::vector<float> y = bench.get(x);
  int dropped = 0;
  for (int n = 0; n < 400; ++n) {
    const float first = y[2 * n * x.stride];
    EXPECT_THAT(first, testing::AnyOf(0, testing::FloatEq(1 / 0.75F)));
    EXPECT_EQ(y[(2 * n + 1) * x.stride + 2], first);
    dropped += first == 0 ? 1 : 0;
  }
  EXPECT_NEAR(dropped, 100, 30);
}

TEST(TransformerFusion, LeavesNoGeluOrSumOfItsOwn) {
  ModelArrays arrays;
  Tape tape(arrays, 2, /*training=*/true, Tensor::bf16);
  forward_of({1, 4, 4}, [](Variable x, Tensor labels) {
    x = prepend_token("token", patch_embedding("patches", x, 8, 2), {});
    x = x + linear("fc2", gelu(linear("fc1", layer_norm("norm", x), 10)), x.cols());
    add_loss(first_token(x), labels);
  })(tape);
  Ops ops = tape.finish();
  fuse_layers(ops);
  const auto count = [&]<class Kind>(const Kind&) {
    return std::ranges::count_if(ops,
                                 [](const Op& op) { return std::holds_alternative<Kind>(op); });
  };
  EXPECT_EQ(count(Add{}) + count(Activation<Gelu>{}) + count(ActivationBackward<Gelu>{}), 0);
  EXPECT_EQ(count(Cast{}), 4) << "of three weights, and of a gradient that leaves the fp32 stream";
}

}  // namespace
}  // namespace ddp
