// The operations of transformers: their tuned forms against the plain ones, and their layers
// against finite differences.
#include "engine/nn/transformer.h"

#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(Transformer);

struct AttentionShape {
  int count, tokens, heads, size;
};

TEST_P(Transformer, AttentionIsThatOfPyTorch) {
  Fixture fixture(*backend_);
  // Of F.scaled_dot_product_attention, with the third key masked.
  const Tensor qkv = fixture.holding({1, 3, 6}, {1, 0, 1, 0, 1, 2,  //
                                                 0, 2, 0, 1, 3, 4,  //
                                                 1, 1, 9, 9, 9, 9});
  const Tensor scores = fixture.tensor({1, 3, 3});
  const Tensor y = fixture.tensor({1, 3, 2});
  const Tensor lengths(fixture.put<int32_t>({2}), {1, 1}, Tensor::i32);
  fixture.run(Attention{1, {{}, lengths}, {qkv, qkv, qkv, 2}, {scores, scores}, y}, kOnBoth);
  for (int r = 0; const float first : {1.6604769F, 2.6088594F, 2.0F}) {
    EXPECT_THAT(fixture.get(y[r++], 2),
                testing::Pointwise(testing::FloatNear(1e-6), {first, first + 1}));
  }
}

TEST_P(Transformer, ACausalMaskHidesLaterTokens) {
  Fixture fixture(*backend_);
  // With equal scores, each token gets the mean of the values so far.
  const Tensor zeros = fixture.tensor({1, 3, 1}, 0);
  const Tensor scores = fixture.tensor({1, 3, 3});
  const Tensor y = fixture.like(zeros);
  fixture.run(Attention{1,
                        {.is_causal = true},
                        {zeros, zeros, fixture.holding(y, {1, 3, 8})},
                        {scores, scores},
                        y},
              kOnBoth);
  EXPECT_LE(largest_difference(fixture.get(y), fixture.get(fixture.holding(y, {1, 2, 4}))), 1e-6);
}

TEST_P(Transformer, AttentionInTilesWithPaddingAndDropout) {
  // The third has several tiles of queries.
  for (const AttentionShape shape :
       {AttentionShape{3, 17, 2, 5}, {2, 50, 3, 32}, {1, 230, 1, 8}, {0, 4, 2, 4}}) {
    for (const bool is_bert : {false, true}) {
      SCOPED_TRACE(fmt::format("{} tokens, masked: {}", shape.tokens, is_bert));
      expect_plain_results(4 * shape.tokens, [&](Fixture& fixture) {
        const auto [count, tokens, heads, size] = shape;
        const int cols = heads * size;
        const auto three = [&fixture, is_bert, cols, shape] {
          const auto one = [&](int width) {
            return fixture.tensor({shape.count, shape.tokens, width}, 2);
          };
          const Tensor q = one(is_bert ? cols : 3 * cols);
          return is_bert ? Qkv{q, one(cols), one(cols)} : Qkv{q, q, q, cols};
        };
        AttentionMask mask;
        if (is_bert) {
          const Tensor lengths(fixture.put<int32_t>({tokens - 3, 1, tokens}), {count, 1},
                               Tensor::i32);
          mask = {fixture.batch(count), lengths, /*dropout=*/0.25F, /*seed=*/7, /*first_unit=*/11};
          mask.is_causal = heads != 2;
        }
        const Tensor scores = fixture.tensor({count, tokens, tokens});
        const Tensor gradient = fixture.like(scores);
        const Attention forward{
            heads, mask, three(), {scores, scores}, fixture.tensor({count, tokens, cols})};
        const AttentionBackward backward{
            heads,  mask, forward.x, forward.scores, {gradient, gradient}, fixture.like(forward.y),
            three()};
        fixture.run(forward, kOnBoth);
        fixture.run(backward, kOnBoth);
        return Results{{"y", fixture.get(forward.y)},
                       {"dq", fixture.get(backward.dx.q)},
                       {"dk", fixture.get(backward.dx.k)},
                       {"dv", fixture.get(backward.dx.v)}};
      });
    }
  }
}

TEST_P(Transformer, AttentionDropsItsShareOfEachRowAnew) {
  constexpr int kTokens = 64;
  Fixture fixture(*backend_);
  // Equal scores, and values that are the identity, make y the probabilities themselves.
  std::vector<float> identity(2 * kTokens * kTokens);
  for (int r = 0; r < 2 * kTokens; ++r) identity[r * kTokens + r % kTokens] = 1;
  const Tensor zeros = fixture.tensor({2, kTokens, kTokens}, 0);
  const Tensor scores = fixture.like(zeros);
  const Tensor y = fixture.like(zeros);
  fixture.run(Attention{1,
                        {fixture.batch(2), {}, 0.25F},
                        {zeros, zeros, fixture.holding(zeros, identity)},
                        {scores, scores},
                        y},
              kOnBoth);
  std::set<std::vector<float>> rows;
  int dropped = 0;
  for (int r = 0; r < 2 * kTokens; ++r) {
    const std::vector<float> row = *rows.insert(fixture.get(y[r], kTokens)).first;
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
      expect_plain_results(std::max({size[0] * size[1], size[2], size[3]}), [&](Fixture& fixture) {
        const auto [count, tokens, in, out] = size;
        const Tensor x = fixture.tensor({count, tokens, in}, 4);
        const Tensor weight = fixture.tensor({out, in}, 0.1F);
        const Tensor bias = by_tanh ? Tensor() : fixture.tensor({out});
        const Tensor z = fixture.tensor({count, tokens, out});
        const Tensor y = fixture.like(z);
        const Tensor sum = fixture.like(z);
        const Tensor dropped = fixture.like(z);
        const Epilogue gelu{.activation = Epilogue::gelu, .gelu_form = {by_tanh}, .result = y};
        const Epilogue add{.residual = fixture.like(z)};
        Epilogue all = add;
        all.activation = by_tanh ? Epilogue::gelu : Epilogue::relu;
        all.dropout = {.batch = fixture.batch(count),
                       .probability = 0.25F,
                       .first_unit = 3,
                       .whole_samples = by_tanh};
        fixture.run(Linear{x, weight, bias, z, gelu}, kOnBoth);
        fixture.run(Linear{x, weight, bias, sum, add}, kOnBoth);
        fixture.run(Linear{x, weight, bias, dropped, all}, kOnBoth);
        const LinearBackward layer{.x = x,
                                   .weight = weight,
                                   .bias = bias,
                                   .dy = fixture.like(z),
                                   .dweight = {fixture.like(weight), by_tanh},
                                   .dbias = {bias ? fixture.like(bias) : bias},
                                   .dx = fixture.like(x),
                                   .has_gelu = true,
                                   .gelu = {by_tanh}};
        fixture.run(layer, kOnBoth);
        return Results{{"z", fixture.get(z)},
                       {"y", fixture.get(y)},
                       {"sum", fixture.get(sum)},
                       {"dropped", fixture.get(dropped)},
                       {"gelu(x)", fixture.get(x)},
                       {"dx", fixture.get(layer.dx)},
                       {"dweight", fixture.get(layer.dweight)},
                       {"dbias", fixture.get(layer.dbias)}};
      });
    }
  }
}

TEST_P(Transformer, GeluIsRightFarOutAndKeepsANan) {
  for (const bool by_tanh : {false, true}) {
    expect_plain_results(1, [&](Fixture& fixture) {
      const Tensor x = fixture.tensor({20, 50}, 8);
      const Tensor y = fixture.like(x);
      const Tensor dx = fixture.like(x);
      fixture.run(Activation<Gelu>{x, y, {by_tanh}}, kOnCpu);
      fixture.run(ActivationBackward<Gelu>{x, dx, dx, {by_tanh}}, kOnCpu);
      return Results{{"y", fixture.get(y)}, {"dx", fixture.get(dx)}};
    });
    Fixture fixture(*backend_);
    const Tensor x = fixture.holding({3}, {NAN, 100, -100});
    fixture.run(Activation<Gelu>{x, x, {by_tanh}}, kOnCpu);
    EXPECT_THAT(fixture.get(x[0], 3),
                testing::ElementsAre(testing::IsNan(), 100, testing::FloatNear(0, 1e-15)));
  }
}

TEST_P(Transformer, LayerNormBesideAShortcut) {
  for (const int cols : {7, 44, 192}) {
    expect_plain_results(300, [&](Fixture& fixture) {
      const Tensor x = fixture.tensor({3, 100, cols}, 3);
      const Tensor weight = fixture.tensor({cols});
      const LayerNorm forward{
          x, weight, fixture.like(weight), 1e-6F, fixture.tensor({3, 1, 100, 2}), fixture.like(x)};
      const LayerNormBackward backward{x,
                                       weight,
                                       forward.moments,
                                       fixture.like(x),
                                       {fixture.like(weight), true},
                                       {fixture.like(weight)},
                                       fixture.like(x),
                                       /*shortcut=*/fixture.like(x)};
      fixture.run(forward, kOnCpu);
      fixture.run(backward, kOnCpu);
      return Results{{"y", fixture.get(forward.y)},
                     {"dx", fixture.get(backward.dx)},
                     {"dweight", fixture.get(backward.dweight)},
                     {"dbias", fixture.get(backward.dbias)}};
    });
  }
}

TEST_P(Transformer, TokensAreMadeMovedAndSummed) {
  expect_plain_results(3, [](Fixture& fixture) -> Results {
    const Tensor images = fixture.tensor({3, 4, 6, 10});
    const Tensor tokens = fixture.tensor({3, 6, 40});
    const Tensor longer = fixture.tensor({3, 7, 40});
    const Tensor table = fixture.tensor({7, 40});
    const Tensor index(fixture.put<int32_t>({6, -1, 7, 8, 15, 16}), {3, 2}, Tensor::i32);
    const Tensor selected = fixture.tensor({3, 2, 40});
    for (const Op& op :
         Ops{Patches{2, images, tokens}, ShiftTokens{-1, tokens, fixture.tensor({40}), longer},
             AddPositions{longer, table, longer}, SelectRows{longer, index, selected},
             SumSamples{longer, {table}}, ShiftTokens{1, longer, {}, tokens},
             Patches{2, images, tokens, /*backward=*/true}}) {
      fixture.run(op, kNowhere);
    }
    return {{"images", fixture.get(images)},
            {"selected", fixture.get(selected)},
            {"table", fixture.get(table)}};
  });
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

// On a GPU these are chains, which have a kernel for each range of widths.
TEST_P(Transformer, ResidualBranchesWithTheNormBeforeOrAfter) {
  for (const auto& [width, norm_first] :
       {std::pair(24, true), {24, false}, {520, true}, {1032, false}, {2056, true}}) {
    SCOPED_TRACE(width);
    expect_right_gradients({1, 2, 2}, [width = width, norm_first = norm_first](Variable x,
                                                                               Tensor labels) {
      x = layer_norm("norm0", patch_embedding("patches", x, width, 1));
      for (const std::string name : {"1", "2"}) {
        const Variable y = linear("down" + name, norm_first ? layer_norm("norm" + name, x) : x, 2);
        const Variable branch = linear("up" + name, y, width);
        x = x + (name == "1" ? dropout(branch, 0.3) : drop_path(branch, 0.3));
        if (!norm_first) x = layer_norm("norm" + name, x);
      }
      add_loss(linear("head", first_token(x), 3), labels);
    });
  }
}

TEST_P(Transformer, AGeluOnRowsThatAGpuTakesInPieces) {
  expect_right_gradients({1, 2, 2}, [](Variable x, Tensor labels) {
    add_loss(linear("head", gelu(linear("wide", flatten(x), 4104)), 3), labels);
  });
}

TEST_P(Transformer, AGeluThatIsNotAllOfTheNextLayersInput) {
  expect_right_gradients({1, 2, 3}, [](Variable x, Tensor labels) {
    x = flatten(x);
    add_loss(linear("b", gelu(linear("a", x, 6), {.by_tanh = true}) + x, 3), labels);
  });
}

TEST_P(Transformer, DropPathTakesWholeSamples) {
  Fixture fixture(*backend_);
  const Tensor x = fixture.holding({400, 2, 3}, std::vector<float>(2400, 1));
  backend_->run(Dropout{{fixture.batch(400), 0.25F, 1, 0, /*whole_samples=*/true}, x, x});
  const std::vector<float> y = fixture.get(x);
  int dropped = 0;
  for (int n = 0; n < 400; ++n) {
    const float first = y[2 * n * x.stride];
    EXPECT_THAT(first, testing::AnyOf(0, testing::FloatEq(1 / 0.75F)));
    EXPECT_EQ(y[(2 * n + 1) * x.stride + 2], first);
    dropped += first == 0 ? 1 : 0;
  }
  EXPECT_NEAR(dropped, 100, 30);
}

}  // namespace
}  // namespace ddp
