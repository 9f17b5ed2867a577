#include "nn/model.h"

#include "cpu/plain_backend.h"
#include "support/scratch.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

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
