// torchvision's and timm's ResNet.
#include "app/models/models.h"

namespace ddp {
namespace {

Variable conv(const std::string& name, Variable x, int channels, int size, int stride) {
  return conv2d(name, x, channels, {size, stride, /*pad=*/size / 2}, /*has_bias=*/false);
}

Variable add_shortcut(const std::string& name, Variable y, Variable x, int stride) {
  if (stride != 1 || x.cols() != y.cols()) {
    x = batch_norm(name + ".downsample.1", conv(name + ".downsample.0", x, y.cols(), 1, stride));
  }
  return relu(y + x);
}

// With a `gain` of 0, as in timm, a block starts as its shortcut alone.
Variable basic_block(const std::string& name, Variable x, int channels, int stride, float gain) {
  Variable y = relu(batch_norm(name + ".bn1", conv(name + ".conv1", x, channels, 3, stride)));
  y = batch_norm(name + ".bn2", conv(name + ".conv2", y, channels, 3, 1), gain);
  return add_shortcut(name, y, x, stride);
}

Variable bottleneck(const std::string& name, Variable x, int channels, int stride, float gain) {
  Variable y = relu(batch_norm(name + ".bn1", conv(name + ".conv1", x, channels, 1, 1)));
  y = relu(batch_norm(name + ".bn2", conv(name + ".conv2", y, channels, 3, stride)));
  y = batch_norm(name + ".bn3", conv(name + ".conv3", y, 4 * channels, 1, 1), gain);
  return add_shortcut(name, y, x, stride);
}

// Its stem shrinks the image fourfold, and the small one keeps it whole.
Architecture resnet(const std::string& name, decltype(&bottleneck) block, const Ints& blocks,
                    float gain) {
  const auto forward = [=](Variable x, const ModelDescription& model, const Recipe& /*recipe*/) {
    x = model.small_stem ? conv("conv1", x, 64, 3, 1) : conv("conv1", x, 64, 7, 2);
    x = relu(batch_norm("bn1", x));
    if (!model.small_stem) x = max_pool2d(x, {.size = 3, .stride = 2, .pad = 1});
    for (int stage = 0; stage < 4; ++stage) {
      for (int i = 0; i < blocks[stage]; ++i) {
        x = block(fmt::format("layer{}.{}", stage + 1, i), x, 64 << stage,
                  stage > 0 && i == 0 ? 2 : 1, gain);
      }
    }
    return linear("fc", global_average_pool(x), model.classes);
  };
  return {name, forward, {"--small-stem"}};
}

}  // namespace

std::vector<Architecture> resnet_models() {
  return {resnet("resnet18", basic_block, {2, 2, 2, 2}, /*gain=*/1),
          resnet("resnet34", basic_block, {3, 4, 6, 3}, /*gain=*/0),
          resnet("resnet50", bottleneck, {3, 4, 6, 3}, /*gain=*/0)};
}

}  // namespace ddp
