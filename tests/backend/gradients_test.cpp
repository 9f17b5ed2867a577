#include "nn/model.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

FOR_EVERY_BACKEND(Gradients);

// For each tensor, the loss's slope at some of its weights against backward's.
void check_by_finite_differences(Backend& backend, const ModelSpec& spec) {
  constexpr int kRows = 3;
  constexpr float kNudge = 2e-3F;
  Bench bench(backend);
  const Batch batch = bench.batch(kRows, spec.features, spec.classes);
  Model model(backend, spec, kRows);
  const Tensors weights = on_host(model.layout().random_tensors(/*seed=*/1));
  model.load_state_dict(lazily(weights));
  model.backpropagate(batch, /*scale=*/1, {GradientSink::overwrite, batch.state}, [](size_t) {});
  const Tensors gradients =
      on_host(model.layout().export_tensors(backend, model.gradients_and_loss().data()));

  const auto loss_with = [&](const std::string& name, size_t i, float nudge) {
    Tensors nudged = weights;
    nudged[name].values[i] += nudge;
    model.load_state_dict(lazily(nudged));
    if (spec.dropout.probability > 0) {  // which score() leaves out
      const float zero = 0;
      backend.upload(model.loss(), &zero, sizeof zero);
      model.backpropagate(batch, 1, {GradientSink::overwrite, batch.state}, [](size_t) {});
      return double{backend.read(model.loss())};
    }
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

TEST_P(Gradients, OfOtherLossesAndOfDropout) {
  check_by_finite_differences(*backend_, {16, {}, 3, {Criterion::cross_entropy, 0.2F}});
  check_by_finite_differences(*backend_, {5, {7, 6}, 2, {Criterion::mse}, {.probability = 0.25F}});
}

}  // namespace
}  // namespace ddp
