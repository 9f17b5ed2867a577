#include "nn/model.h"

#include "cpu/plain_backend.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

FOR_EVERY_BACKEND(Gradients);

// For each tensor, the loss's slope at some of its weights against backward's.
void check_by_finite_differences(Backend& backend, const ModelSpec& spec) {
  constexpr int kRows = 3;
  constexpr float kNudge = 2e-3F;
  Bench bench(backend);
  const Batch batch = bench.batch(kRows, spec.features, spec.classes);
  Model model(backend, spec, kRows);
  const Tensors weights = model.layout().random_tensors(/*seed=*/1);
  model.load_state_dict(weights);
  model.backpropagate(batch, /*scale=*/1, {GradientSink::overwrite, batch.state});
  const Tensors gradients =
      model.layout().export_tensors(backend, model.gradients_and_loss().data());

  const auto loss_with = [&](const std::string& name, size_t i, float nudge) {
    Tensors nudged = weights;
    nudged[name].values[i] += nudge;
    model.load_state_dict(nudged);
    Score* total = bench.put<Score>({{}});
    model.score(batch, total);
    return backend.read(total).loss_sum;
  };
  for (const auto& [name, gradient] : gradients) {
    float steepest = 0;
    for (size_t i = 0; i < gradient.values.size(); i += 1 + gradient.values.size() / 12) {
      const double slope = (loss_with(name, i, kNudge) - loss_with(name, i, -kNudge)) / 2 / kNudge;
      // The loss is rounded to about 5e-7, and the difference is divided by 4e-3.
      EXPECT_NEAR(gradient.values[i], slope, 3e-4) << name << "[" << i << "]";
      steepest = std::max(steepest, std::abs(gradient.values[i]));
    }
    EXPECT_GT(steepest, 1e-2) << name << " is too flat to test anything";
  }
}

TEST_P(Gradients, OfTheLinearModel) {
  check_by_finite_differences(*backend_, {.features = 32, .hidden = {}, .classes = 5});
  check_by_finite_differences(*backend_, {.features = 7, .hidden = {}, .classes = 19});
}

TEST_P(Gradients, OfTheMlp) {
  check_by_finite_differences(*backend_, {.features = 9, .hidden = {11, 6}, .classes = 4});
}

TEST(Model, HasPyTorchsNamesAndFirstWeights) {
  PlainBackend backend;
  EXPECT_THAT(Model(backend, {784, {}, 10}, 1).state_dict(),
              ElementsAre(Key("net.bias"), Key("net.weight")));
  const Model mlp(backend, {784, {256}, 10}, 1);
  const Tensors tensors = mlp.layout().random_tensors(0);
  EXPECT_THAT(tensors, ElementsAre(Key("net.0.bias"), Key("net.0.weight"), Key("net.2.bias"),
                                   Key("net.2.weight")));
  EXPECT_NE(tensors, mlp.layout().random_tensors(1));

  // Uniform within 1/28 of zero.
  const Tensor& weight = tensors.at("net.0.weight");
  EXPECT_THAT(weight.shape, ElementsAre(256, 784));
  std::vector<double> quarters(4);
  for (const float w : weight.values) quarters.at(std::floor(w * 56 + 2)) += 1.0 / (256 * 784);
  EXPECT_THAT(quarters, testing::Each(testing::DoubleNear(0.25, 0.005)));
}

TEST(Model, RefusesWeightsOfAnotherModel) {
  PlainBackend backend;
  Model model(backend, {4, {}, 3}, 1);
  const auto refusal_after = [&](const std::function<void(Tensors&)>& change) {
    Tensors tensors = model.state_dict();
    change(tensors);
    return refusal([&] { model.load_state_dict(tensors); });
  };
  EXPECT_THAT(refusal_after([](Tensors& t) { t.erase("net.bias"); }), HasSubstr("no tensor net.b"));
  EXPECT_THAT(refusal_after([](Tensors& t) { t["extra"]; }), HasSubstr("extra has no place"));
  EXPECT_THAT(refusal_after([](Tensors& t) {
                t["net.weight"].shape = {4, 3};
              }),
              HasSubstr("shape [4, 3] where the model's has [3, 4]"));
}

}  // namespace
}  // namespace ddp
