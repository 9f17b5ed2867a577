#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(FirstWeights);

// There are filters, a transposed matrix, padded rows, running statistics and every kind of draw.
Forward all_kinds() {
  return forward_of({3, 1, 1}, [](Variable x, Tensor labels) {
    x = flatten(batch_norm("norm", conv2d("conv", x, 5, {3, 1, 1})));
    const Tensor weight = x.tape->parameter({.name = "turned",
                                             .shape = {5, 20011},
                                             .init = {Init::normal, 0.02F},
                                             .is_transposed = true});
    add_loss(linear("head", linear(x, weight, x.tape->parameter({"bias", {20011}})), 3), labels);
  });
}

TEST_P(FirstWeights, AreDrawnOnTheDeviceWithTheHostsBits) {
  Model model(*backend_, all_kinds(), 2, /*ema_decay=*/0.9);
  model.draw_weights(/*seed=*/7);
  const Tensors expected = on_host(model.random_state_dict(/*seed=*/7));
  EXPECT_EQ(on_host(model.state_dict()), expected);
  EXPECT_EQ(on_host(model.average_state_dict(backend_->downloader())), expected);
}

// Among so many, some lie too near the middle of two floats for a vectorised cosine to tell.
TEST_P(FirstWeights, MillionsOfNormalOnesHaveTheHostsBits) {
  const int rows = backend_->device() == "cpu" ? 500 : 5;
  ParameterLayout layout;
  layout.add({{.name = "filters", .shape = {rows, 100, 3, 3}, .init = {Init::normal, 0.3F}}}, 100);
  layout.add(
      {{.name = "matrix", .shape = {rows, 4001}, .init = {Init::normal, 0.02F}, .number = 1}},
      4016);
  layout.add({{.name = "turned",
               .shape = {77, rows},
               .init = {Init::normal, 1},
               .is_transposed = true,
               .number = 2}},
             80);
  const auto array = backend_->make<float>(layout.size());
  layout.draw(*backend_, /*seed=*/3, array.get());
  EXPECT_TRUE(on_host(layout.export_tensors(backend_->downloader(), array.get())) ==
              on_host(layout.random_tensors(/*seed=*/3)));
}

TEST_P(FirstWeights, ANanOrAnInfinityIsNamedWhereverItIs) {
  Model model(*backend_, all_kinds(), 2, /*ema_decay=*/0.9);
  Tensors sound = on_host(model.random_state_dict(/*seed=*/7));
  sound["bias"].values[0] = std::numeric_limits<float>::max();
  model.load_state_dict(lazily(sound));
  EXPECT_EQ(model.first_not_finite(), std::nullopt);
  for (const auto& [name, value] : {std::pair("turned", NAN), {"norm.running_var", -INFINITY}}) {
    Tensors spoiled = sound;
    spoiled[name].values.back() = value;
    model.load_state_dict(lazily(spoiled), lazily(sound));
    EXPECT_EQ(model.first_not_finite(), name);
    model.load_state_dict(lazily(sound), lazily(spoiled));
    EXPECT_EQ(model.first_not_finite(), name) << "in the average";
  }
}

}  // namespace
}  // namespace ddp
