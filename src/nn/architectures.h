// The models, under the names that their PyTorch twins give their tensors.
#pragma once

#include "nn/model.h"

namespace ddp {

struct DenseLayer {
  std::string name;
  int width;
};

// Sequential(Conv2d, ReLU, MaxPool2d, Conv2d, ReLU, MaxPool2d, Flatten, Linear, ReLU, Linear).
inline void define_cnn(Trunk& trunk) {
  trunk.add<Conv>("net.0", 16, Window{.size = 3, .pad = 1}, /*bias=*/true);
  trunk.add<ReluPool>(Window{.size = 2, .stride = 2});
  trunk.add<Conv>("net.3", 32, Window{.size = 3, .pad = 1}, /*bias=*/true);
  trunk.add<ReluPool>(Window{.size = 2, .stride = 2});
}

// torchvision's. Its stem shrinks the image fourfold, and the small one keeps it whole.
inline void define_resnet18(Trunk& trunk, bool small_stem) {
  trunk.add<Conv>("conv1", 64, small_stem ? Window{3, 1, 1} : Window{7, 2, 3});
  trunk.add<BatchNorm>("bn1", /*relu=*/small_stem);
  if (!small_stem) trunk.add<ReluPool>(Window{3, 2, 1});
  for (int stage = 1, channels = 64; stage <= 4; ++stage, channels *= 2) {
    trunk.add<ResidualBlock>(fmt::format("layer{}.0", stage), channels, stage == 1 ? 1 : 2);
    trunk.add<ResidualBlock>(fmt::format("layer{}.1", stage), channels, /*stride=*/1);
  }
  trunk.add<GlobalAveragePool>();
}

inline void define_trunk(Trunk& trunk, const ModelSpec& spec) {
  if (spec.body == ModelSpec::cnn) define_cnn(trunk);
  if (spec.body == ModelSpec::resnet18) define_resnet18(trunk, spec.small_stem);
}

// What follows the trunk, with a ReLU after all but the last.
inline std::vector<DenseLayer> dense_layers(const ModelSpec& spec) {
  if (spec.body == ModelSpec::cnn) return {{"net.7", 128}, {"net.9", spec.classes}};
  if (spec.body == ModelSpec::resnet18) return {{"fc", spec.classes}};
  if (spec.hidden.empty()) return {{"net", spec.classes}};
  std::vector<DenseLayer> layers;
  const auto add = [&](int width) {  // in a Sequential, each ReLU takes an index too
    layers.push_back({fmt::format("net.{}", 2 * layers.size()), width});
  };
  for (const int width : spec.hidden) add(width);
  add(spec.classes);
  return layers;
}

}  // namespace ddp
