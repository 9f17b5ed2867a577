// What each backend's rewrite makes of the models. tape_test.cpp holds the results equal.
#include "app/tasks/classification.h"
#include "cuda/conv_fusion.h"
#include "cuda/head.h"
#include "engine/cpu/fusions.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

// Holds a step's operations after the rewrite.
struct Rewritten {
  Rewritten(Backend& backend, ModelDescription description, const Recipe& recipe = {})
      : tape(arrays, 64, /*training=*/true, &backend) {
    description.input = {1, 28, 28};
    Classification(description, recipe).forward(tape);
    list = tape.finish();
    backend.rewrite(list);
  }

  template <class Wanted>
  int count() {
    return static_cast<int>(std::ranges::count_if(list.ops, &Op::get_if<Wanted>));
  }

  ModelArrays arrays;
  Tape tape;
  OpList list;
};

FOR_EVERY_BACKEND(Rewrite);

TEST_P(Rewrite, FusesTheHeadOnAGpuAndAllOfTheLinearModelOnACpu) {
  const Fixture fixture(*backend_);
  Rewritten linear(*backend_, {.classes = 10});
  EXPECT_EQ(linear.count<LinearClassifier>(), fixture.is_among(kOnCpu));
  EXPECT_EQ(linear.count<cuda::Head>(), fixture.is_among(kOnGpu));
  Rewritten wide(*backend_, {.classes = 257});
  EXPECT_EQ(wide.count<cuda::Head>() + wide.count<LinearClassifier>(), 0);
}

TEST_P(Rewrite, LeavesNoReluAndNoShortcutToItself) {
  need_convolutions();
  if (IsSkipped()) return;
  const bool fuses = Fixture(*backend_).is_among(kOnBoth);
  for (const auto& [name, relus] : {std::pair("mlp", 2), {"cnn", 3}, {"resnet18", 17}}) {
    Rewritten model(*backend_, {.model = name, .classes = 10});
    EXPECT_EQ(model.count<Activation<Relu>>(), fuses ? 0 : relus) << name;
    EXPECT_EQ(model.count<ActivationBackward<Relu>>(), fuses ? 0 : relus) << name;
  }
  // Backward adds up the two gradients of each block's input, which a GPU's norms do on the way.
  const int on_cpu = fuses ? 8 : 16;
  EXPECT_EQ(Rewritten(*backend_, {.model = "resnet18", .classes = 10}).count<Add>(),
            backend_->device() == "cpu" ? on_cpu : 0);
}

TEST_P(Rewrite, HasNoBackwardForAFrozenBackbone) {
  need_convolutions();
  if (IsSkipped()) return;
  const ModelDescription resnet{.model = "resnet18", .classes = 10};
  EXPECT_EQ(Rewritten(*backend_, resnet, {.freeze = "backbone"}).count<ConvBackward>(), 0);
  EXPECT_EQ(Rewritten(*backend_, resnet, {.freeze = "conv1,bn1,layer1"}).count<ConvBackward>(), 15);
  Rewritten middle(*backend_, resnet, {.freeze = "layer"});
  int trained = 0;
  for (const Op& op : middle.list.ops) {
    const auto* beside = op.get_if<cuda::OnSecondStream>();
    const auto* backward = beside != nullptr ? &beside->conv : op.get_if<ConvBackward>();
    trained += backward != nullptr && backward->dweight ? 1 : 0;
  }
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
    const Model model(*backend_, forward_of({1, 2, 2}, layers), 1);
    return !has_update(step_with_update(*backend_, model, Optimizer(*backend_, model, {})));
  };
  EXPECT_EQ(can_fuse([](Variable x) { return linear("b", x, 4); }),
            Fixture(*backend_).is_among(kOnBoth));
  EXPECT_FALSE(can_fuse([](Variable x) { return linear("a", x, 4); }));
  EXPECT_FALSE(can_fuse([](Variable x) { return layer_norm("b", x); }));
}

// The branch beside the sum lies between the layer and the sum, and its loss between the others.
TEST_P(Rewrite, FollowsProducersAndConsumersWhateverLiesBetween) {
  const auto layers = [](Variable x, Tensor labels) {
    const Variable product = linear("a", flatten(x), 16);
    const Variable other = layer_norm("norm", linear("b", flatten(x), 16));
    const Variable dropped = dropout(product, 0.5);
    add_loss(other, labels);
    add_loss(other + dropped, labels);
  };
  const Model model(*backend_, forward_of({1, 2, 2}, layers), 1);
  std::multiset<std::string> names;
  for (const Op& op : model.training_list().ops) names.insert(name_of(op));
  EXPECT_EQ(names.count("Linear+Dropout+Add"), Fixture(*backend_).is_among(kOnCpu));
  EXPECT_EQ(names.count("Chain<Residual>+Bias+Dropout+Add"), Fixture(*backend_).is_among(kOnGpu));
  expect_right_gradients({1, 2, 2}, layers);
}

}  // namespace
}  // namespace ddp
