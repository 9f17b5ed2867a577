// What each backend's rewrite makes of the models. tape_test.cpp holds the results equal.
#include "app/tasks/classification.h"
#include "engine/ops/arguments.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

// Holds a step's operations after the rewrite.
struct Rewritten {
  Rewritten(Backend& backend, ModelDescription description, const Recipe& recipe = {}) {
    description.input = {1, 28, 28};
    Classification(description, recipe).forward(tape);
    ops = tape.finish();
    backend.rewrite(ops);
  }

  template <class Wanted>
  int count() {
    int found = 0;
    for_each_argument<Wanted>(ops, [&](const Wanted&) { ++found; });
    return found;
  }

  ModelArrays arrays;
  Tape tape{arrays, 64, /*training=*/true};
  Ops ops;
};

FOR_EVERY_BACKEND(Rewrite);

TEST_P(Rewrite, FusesTheHeadOnAGpuAndAllOfTheLinearModelOnACpu) {
  const Bench bench(*backend_);
  Rewritten linear(*backend_, {.classes = 10});
  EXPECT_EQ(linear.count<Classifier>(), bench.is_among(kOnCpu));
  EXPECT_EQ(linear.count<Head>(), bench.is_among(kOnBoth));
  EXPECT_EQ(Rewritten(*backend_, {.classes = 257}).count<Head>(), 0);
}

TEST_P(Rewrite, LeavesNoReluAndNoShortcutToItself) {
  need_convolutions();
  if (IsSkipped()) return;
  const bool fuses = Bench(*backend_).is_among(kOnBoth);
  for (const auto& [name, relus] : {std::pair("mlp", 2), {"cnn", 3}, {"resnet18", 17}}) {
    Rewritten model(*backend_, {.model = name, .classes = 10});
    EXPECT_EQ(model.count<Activation<Relu>>(), fuses ? 0 : relus) << name;
    EXPECT_EQ(model.count<ActivationBackward<Relu>>(), fuses ? 0 : relus) << name;
  }
  // Backward adds up the two gradients of each block's input.
  EXPECT_EQ(Rewritten(*backend_, {.model = "resnet18", .classes = 10}).count<Add>(),
            fuses ? 8 : 16);
}

TEST_P(Rewrite, HasNoBackwardForAFrozenBackbone) {
  need_convolutions();
  if (IsSkipped()) return;
  const ModelDescription resnet{.model = "resnet18", .classes = 10};
  EXPECT_EQ(Rewritten(*backend_, resnet, {.freeze = "backbone"}).count<ConvBackward>(), 0);
  EXPECT_EQ(Rewritten(*backend_, resnet, {.freeze = "conv1,bn1,layer1"}).count<ConvBackward>(), 15);
  Rewritten middle(*backend_, resnet, {.freeze = "layer"});
  int trained = 0;
  for_each_argument<ConvBackward>(middle.ops,
                                  [&](const ConvBackward& op) { trained += op.dweight ? 1 : 0; });
  EXPECT_EQ(trained, 1);
}

TEST_P(Rewrite, GivesThreadsTheirOwnCopiesOfTheInput) {
  const int wanted = GetParam().name == "ThreeThreads" ? 1 : 0;
  Rewritten mlp(*backend_, {.model = "mlp", .classes = 10});
  EXPECT_EQ(mlp.count<WithCopies<Gather>>(), wanted);
  EXPECT_EQ(mlp.count<WithCopies<Linear>>(), wanted);
  EXPECT_EQ(mlp.count<WithCopies<LinearBackward>>(), wanted);
}

TEST_P(Rewrite, FusesSgdOnlyWhereEachParameterIsOneLinearLayers) {
  const auto can_fuse = [&](const std::function<Variable(Variable)>& second) {
    const auto layers = [&](Variable x, Tensor labels) {
      add_loss(second(linear("a", flatten(x), 4)), labels);
    };
    return Model(*backend_, forward_of({1, 2, 2}, layers), 1).can_fuse_sgd();
  };
  EXPECT_TRUE(can_fuse([](Variable x) { return linear("b", x, 4); }));
  EXPECT_FALSE(can_fuse([](Variable x) { return linear("a", x, 4); }));
  EXPECT_FALSE(can_fuse([](Variable x) { return layer_norm("b", x); }));
}

}  // namespace
}  // namespace ddp
