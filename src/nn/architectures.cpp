#include "nn/architectures.h"

#include <utility>

#include "nn/images/trunk.h"

namespace ddp {
namespace {

// Sequential(Conv2d, ReLU, MaxPool2d, Conv2d, ReLU, MaxPool2d, Flatten, Linear, ReLU, Linear).
void define_cnn(Trunk& trunk) {
  trunk.add<Conv>("net.0", 16, Window{.size = 3, .pad = 1}, /*bias=*/true);
  trunk.add<ReluPool>(Window{.size = 2, .stride = 2});
  trunk.add<Conv>("net.3", 32, Window{.size = 3, .pad = 1}, /*bias=*/true);
  trunk.add<ReluPool>(Window{.size = 2, .stride = 2});
}

// torchvision's. Its stem shrinks the image fourfold, and the small one keeps it whole.
void define_resnet18(Trunk& trunk, bool small_stem) {
  trunk.add<Conv>("conv1", 64, small_stem ? Window{3, 1, 1} : Window{7, 2, 3});
  trunk.add<BatchNorm>("bn1", /*relu=*/small_stem);
  if (!small_stem) trunk.add<ReluPool>(Window{3, 2, 1});
  for (int stage = 1, channels = 64; stage <= 4; ++stage, channels *= 2) {
    trunk.add<ResidualBlock>(fmt::format("layer{}.0", stage), channels, stage == 1 ? 1 : 2);
    trunk.add<ResidualBlock>(fmt::format("layer{}.1", stage), channels, /*stride=*/1);
  }
  trunk.add<GlobalAveragePool>();
}

}  // namespace

std::vector<std::string> model_names() { return {"linear", "mlp", "cnn", "resnet18"}; }

void define_trunk(Trunk& trunk, const ModelSpec& spec) {
  if (spec.name == "cnn") define_cnn(trunk);
  if (spec.name == "resnet18") define_resnet18(trunk, spec.small_stem);
}

std::vector<DenseLayer> dense_layers(const ModelSpec& spec) {
  if (spec.name == "cnn") return {{"net.7", 128}, {"net.9", spec.classes}};
  if (spec.name == "resnet18") return {{"fc", spec.classes}};
  if (spec.hidden.empty()) return {{"net", spec.classes}};
  std::vector<DenseLayer> layers;
  const auto add = [&](int width) {  // in a Sequential, each ReLU takes an index too
    layers.push_back({fmt::format("net.{}", 2 * layers.size()), width});
  };
  for (const int width : spec.hidden) add(width);
  add(spec.classes);
  return layers;
}

double ModelSpec::multiply_adds() const {
  if (!is_dense()) return (name == "resnet18" ? 3e4 : 1.5e3) * image.area();
  double sum = 0;
  for (double in = features; const DenseLayer& layer : dense_layers(*this)) {
    sum += std::exchange(in, layer.width) * layer.width;
  }
  return sum;
}

}  // namespace ddp
