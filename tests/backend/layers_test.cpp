// Each layer's backward against finite differences, and its forward against PyTorch's numbers.
#include "support/backend_test.h"

namespace ddp {
namespace {

using testing::FloatNear;
using testing::Pointwise;

FOR_EVERY_BACKEND(Layer);

TEST_P(Layer, Gelu) {
  Fixture fixture(*backend_);
  const Tensor x = fixture.holding({5}, {-3, -0.5F, 0, 1, 4});
  backend_->run(Activation<Gelu>{x, x});
  EXPECT_THAT(fixture.get(x[0], 5), Pointwise(FloatNear(1e-6), {-0.00404969F, -0.15426877F, 0.0F,
                                                                0.84134475F, 3.99987332F}));

  expect_right_gradients({1, 2, 3}, [](Variable x, Tensor labels) {
    add_loss(gelu(linear("fc", flatten(x), 7)), labels);
  });
}

TEST_P(Layer, LayerNorm) {
  Fixture fixture(*backend_);
  const Tensor x = fixture.holding({2, 3}, {1, 2, 6, 10001, 10002, 10006});
  backend_->run(LayerNorm{x, fixture.holding({3}, {1, 2, 3}), fixture.holding({3}, {0, 0, 1}),
                          /*eps=*/0.5F, fixture.tensor({2, 2}), x});
  for (const int r : {0, 1}) {
    EXPECT_THAT(fixture.get(x[r], 3),
                Pointwise(FloatNear(1e-6), {-0.87988269F, -0.87988269F, 4.95947211F}));
  }

  // Over each pixel's channels, and over more columns than a GPU's warp has lanes.
  expect_right_gradients({2, 2, 3}, [](Variable x, Tensor labels) {
    x = flatten(layer_norm("norm1", linear("fc1", x, 6)));
    add_loss(layer_norm("norm2", linear("fc2", x, 45)), labels);
  });
}

TEST_P(Layer, Linear) {
  for (const int features : {7, 32}) {
    for (const int classes : {5, 19}) {
      expect_right_gradients({1, 1, features}, [&](Variable x, Tensor labels) {
        add_loss(linear("net", flatten(x), classes), labels);
      });
    }
  }
}

TEST_P(Layer, ReluDropoutAndEachLoss) {
  for (const Criterion criterion : {Criterion{}, {.smoothing = 0.2F}, {Criterion::mse}}) {
    for (const double probability : {0.0, 0.25}) {
      expect_right_gradients({1, 3, 3}, [&](Variable x, Tensor labels) {
        x = dropout(relu(linear("a", flatten(x), 11)), probability);
        x = dropout(relu(linear("b", x, 6)), probability);
        add_loss(linear("c", x, 4), labels, criterion);
      });
    }
  }
}

TEST_P(Layer, BatchNormAndReluBeforeAPool) {
  expect_right_gradients({3, 4, 4}, [](Variable x, Tensor labels) {
    x = max_pool2d(relu(batch_norm("bn", linear("a", x, 16))), {3, 2, 1});
    add_loss(linear("b", flatten(x), 3), labels);
  });
}

// A sum gives both terms the same gradient, which a fused ReLU must not change for the other.
TEST_P(Layer, AReluBesideAShortcut) {
  for (const bool has_norm : {false, true}) {
    expect_right_gradients({3, 2, 2}, [&](Variable x, Tensor labels) {
      const Variable shortcut = linear("a", x, 16);
      x = linear("b", x, 16);
      if (has_norm) x = batch_norm("bn", x) + x;
      add_loss(relu(x) + shortcut, labels);
    });
  }
}

TEST_P(Layer, AResidualBlock) {
  need_convolutions();
  if (IsSkipped()) return;
  expect_right_gradients({3, 3, 3}, [](Variable x, Tensor labels) {
    x = conv2d("stem", x, 16, {3, 1, 1});
    const Variable y = relu(batch_norm("bn1", conv2d("conv1", x, 16, {3, 1, 1}, false)));
    x = relu(batch_norm("bn2", conv2d("conv2", y, 16, {3, 1, 1}, false)) + x);
    add_loss(linear("fc", global_average_pool(x), 3), labels);
  });
}

// The mean over a sample's rows, times a weight, for each term.
TEST_P(Layer, ALossHasAnyNumberOfTerms) {
  const auto loss_of = [&](int rows, const std::vector<float>& weights) {
    Model model(*backend_,
                forward_of({1, 1, rows},
                           [&](Variable x, Tensor labels) {
                             for (const float weight : weights)
                               add_loss(linear("zero", x, 5), labels, {}, weight);
                           }),
                2);
    Fixture fixture(*backend_);
    model.backpropagate(fixture.batch(2, {1, 1, rows}, 5));
    return backend_->read(model.loss()) / std::log(5);
  };
  EXPECT_NEAR(loss_of(1, {1}), 2, 1e-5);
  EXPECT_NEAR(loss_of(7, {1, 0.25F}), 2.5, 1e-5);
}

}  // namespace
}  // namespace ddp
