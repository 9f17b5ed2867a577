// The binary student's operations. A step has no slope to compare with, so its numbers are worked
// out by hand from the formulas.
#include "app/models/binary_layers.h"

#include "support/backend_test.h"
#include "support/tensors.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(Binary);

void expect_row(Fixture& fixture, const Tensor& tensor, int r, const std::vector<float>& expected) {
  EXPECT_THAT(fixture.get(tensor[r], tensor.cols()),
              testing::Pointwise(testing::FloatNear(1e-6), expected));
}

TEST_P(Binary, SignHasATentForItsSlope) {
  Fixture fixture(*backend_);
  const Tensor x = fixture.holding({2, 3}, {-2, 0.25F, -0.5F, 0.25F, -0.5F, 1});
  const Tensor move = fixture.holding({3}, {0, 0, 0.5F});
  const Tensor y = fixture.like(x);
  backend_->run(Activation<Sign>{x, y, {}, {move}});
  expect_row(fixture, y, 0, {-1, 1, 0});
  expect_row(fixture, y, 1, {1, -1, 1});
  const ActivationBackward<Sign> backward{
      x, fixture.holding(x, {1, 2, 3, 4, 5, 6}), y, {}, {move}, {{fixture.like(move)}}};
  backend_->run(backward);
  expect_row(fixture, y, 0, {0, 3, 6});
  expect_row(fixture, y, 1, {6, 5, 0});
  expect_row(fixture, backward.gradients[0], 0, {6, 8, 6});
}

TEST_P(Binary, AWeightIsCentredForItsSignAlone) {
  Fixture fixture(*backend_);
  const Tensor w = fixture.holding({1, 4}, {0.25F, 2, 0.75F, -1});  // the mean is 0.5
  const Tensor y = fixture.like(w);
  backend_->run(BinaryWeight{w, y});
  expect_row(fixture, y, 0, {-1, 1, 1, -1});
  backend_->run(
      BinaryWeightBackward{w, fixture.holding(w, {1, 2, 7, 4}), {y, /*accumulate=*/true}});
  expect_row(fixture, y, 0, {-1 + 1 - 2, 1 + 0 - 2, 1 + 7 - 2, -1 + 0 - 2});
}

TEST_P(Binary, AttentionRoundsToItsClipAndLearnsIt) {
  Fixture fixture(*backend_);
  // Each query's probabilities are 0.1, 0.3 and 0.6: with a clip of 0.4, q is 0.25, 0.75 and 1.5.
  const auto column = [&](const std::vector<float>& values) {
    return fixture.holding({1, 3, 1}, values);
  };
  const Qkv x{column({1, 1, 1}), column({0, std::log(3.0F), std::log(6.0F)}), column({1, 2, 4})};
  const Tensor scores = fixture.tensor({1, 3, 3});
  const Tensor gradient = fixture.like(scores);
  const Tensor clip = fixture.holding({1}, {0.4F});
  const Tensor y = fixture.like(x.q);
  backend_->run(BinaryAttention{{1, {}, x, {scores, scores}, y}, clip});
  expect_row(fixture, y, 2, {0.4F * (2 + 4)});

  const Qkv dx{fixture.like(y), fixture.like(y), fixture.like(y)};
  const BinaryAttentionBackward backward{
      {1, {}, x, {scores, scores}, {gradient, gradient}, column({1, 0, 0}), dx},
      clip,
      fixture.tensor({1, 1, 1, 3}),
      {fixture.like(clip)}};
  backend_->run(backward);
  expect_row(fixture, backward.dclip, 0, {-0.25F * 1 + 0.25F * 2 + 4});
  // The probabilities get 1, 2 and 0, whose weighted mean is 0.7.
  for (int t = 0; const float ds : {0.1F * 0.3F, 0.3F * 1.3F, 0.6F * -0.7F}) {
    expect_row(fixture, dx.v, t, {t == 0 ? 0 : 0.4F});
    expect_row(fixture, dx.k, t++, {ds});
  }
}

TEST_P(Binary, TheOperationsOnColumnsMatchTheirPlainForms) {
  expect_plain_results(18, [](Fixture& fixture) {
    const Tensor x = fixture.tensor({2, 9, 40});
    const Tensor dy = fixture.like(x);
    const Tensor move = fixture.tensor({40});
    const Tensor slope = fixture.like(move);
    const Tensor y = fixture.like(x);
    const Tensor narrow = fixture.tensor({2, 9, 10});
    const Gradient dmove{fixture.like(move)};
    const Gradient dslope{fixture.like(move)};
    const Gradient dlast{fixture.like(move)};
    Results results;
    for (const Op& op :
         Ops{Activation<Sign>{x, y, {}, {move}},
             ActivationBackward<Sign>{x, dy, y, {}, {move}, {dmove}},
             Activation<Rprelu>{x, y, {}, {move, slope, move}},
             ActivationBackward<Rprelu>{x, dy, y, {}, {move, slope, move}, {dmove, dslope, dlast}},
             Activation<LayerScale>{x, y, {}, {slope, move}},
             ActivationBackward<LayerScale>{x, dy, y, {}, {slope, move}, {dslope, dmove}},
             Regroup{/*are_adjacent=*/true, 0.25F, x, narrow},
             Regroup{/*are_adjacent=*/false, 1, narrow, y}}) {
      fixture.run(op, kNowhere);
      for (const Tensor& result : std::array<Tensor, 5>{y, narrow, dmove, dslope, dlast})
        results[fmt::format("{} {}", name_of(op), results.size())] = fixture.get(result);
    }
    return results;
  });
}

TEST_P(Binary, AttentionMatchesItsPlainForm) {
  expect_plain_results(2 * 9 * 9, [](Fixture& fixture) -> Results {
    const auto tokens = [&] { return fixture.tensor({2, 9, 16}); };
    const Qkv x{tokens(), tokens(), tokens()};
    const Tensor scores = fixture.tensor({2, 9, 9});
    const Tensor gradient = fixture.like(scores);
    const BinaryAttention forward{{2, {}, x, {scores, scores}, tokens()},
                                  fixture.holding({1}, {0.2F})};
    const Qkv dx{tokens(), tokens(), tokens()};
    const BinaryAttentionBackward backward{
        {2, {}, x, {scores, scores}, {gradient, gradient}, tokens(), dx},
        forward.clip,
        fixture.tensor({2, 1, 2, 9}),
        {fixture.like(forward.clip)}};
    fixture.run(forward, kNowhere);
    fixture.run(backward, kNowhere);
    return {{"y", fixture.get(forward.attention.y)},
            {"dq", fixture.get(dx.q)},
            {"dk", fixture.get(dx.k)},
            {"dv", fixture.get(dx.v)},
            {"dclip", fixture.get(backward.dclip)}};
  });
}

TEST_P(Binary, TheSmoothLayers) {
  expect_right_gradients({3, 2, 2}, [](Variable x, Tensor labels) {
    x = linear("a", x, 5);
    x = rprelu("wide", linear("b", x, 20) + regroup(x, 20));
    x = layer_scale("scale", rprelu("narrow", regroup(x, 5)));
    add_loss(linear("c", flatten(x), 3), labels);
  });
}

TEST_P(Binary, RegroupTilesToWidenAndPoolsToNarrow) {
  Fixture fixture(*backend_);
  const Tensor wide = fixture.tensor({1, 4});
  const Tensor narrow = fixture.holding({1, 2}, {1, 2});
  backend_->run(Regroup{/*are_adjacent=*/false, 1, narrow, wide});
  expect_row(fixture, wide, 0, {1, 2, 1, 2});
  backend_->run(Regroup{/*are_adjacent=*/true, 0.5F, fixture.holding(wide, {1, 2, 3, 5}), narrow});
  expect_row(fixture, narrow, 0, {1.5F, 4});
}

TEST_P(Binary, ATeacherOnTheTapeIsNoPartOfTheModel) {
  const auto layers = [](Variable x, double drop) {
    return linear("fc", dropout(flatten(batch_norm("bn", x)), drop), 3);
  };
  const auto student = [&](Variable x, Tensor labels) { add_loss(layers(x, 0), labels); };
  const auto with_teacher = [&](Variable x, Tensor labels) {
    if (!x.tape->training) return student(x, labels);
    const Variable known = x.tape->without_training([&] { return layers(x, 0.5); });
    const SoftLabels targets{known, x.tape->like(known)};
    x.tape->run(targets);
    student(x, targets.labels);
  };
  const Model alone(*backend_, forward_of({2, 2, 2}, student), 4);
  Model model(*backend_, forward_of({2, 2, 2}, with_teacher), 4);
  EXPECT_EQ(model.gradients_and_loss().size(), alone.gradients_and_loss().size());
  EXPECT_EQ(model.state_dict().size(), alone.state_dict().size());

  // A student of zeros answers 1/3 each, and a teacher with only a bias answers its softmax.
  Tensors teacher = on_host(model.random_state_dict(1));
  std::ranges::fill(teacher["fc.weight"].values, 0);
  teacher["fc.bias"].values = {0, std::log(3.0F), std::log(6.0F)};
  model.load_constants(lazily(teacher));
  Fixture fixture(*backend_);
  model.backpropagate(fixture.batch(4, {2, 2, 2}, 3));
  const auto bias = model.layout().parameters().back();
  expect_row(fixture, bias.at(&model.gradients_and_loss()[bias.offset]), 0,
             {(1 / 3.0F - 0.1F) / 2, (1 / 3.0F - 0.3F) / 2, (1 / 3.0F - 0.6F) / 2});
}

}  // namespace
}  // namespace ddp
