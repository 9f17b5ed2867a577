// torchvision's ResNet.
#include "models/models.h"

namespace ddp {
namespace {

Variable conv(const std::string& name, Variable x, int channels, int size, int stride) {
  return conv2d(name, x, channels, {size, stride, /*pad=*/size / 2}, /*has_bias=*/false);
}

Variable basic_block(const std::string& name, Variable x, int channels, int stride) {
  Variable y = relu(batch_norm(name + ".bn1", conv(name + ".conv1", x, channels, 3, stride)));
  y = batch_norm(name + ".bn2", conv(name + ".conv2", y, channels, 3, 1));
  if (stride != 1 || x.cols() != channels) {
    x = batch_norm(name + ".downsample.1", conv(name + ".downsample.0", x, channels, 1, stride));
  }
  return relu(y + x);
}

// Its stem shrinks the image fourfold, and the small one keeps it whole.
Variable resnet18(Variable x, const ModelDescription& model, const Recipe& /*recipe*/) {
  x = model.small_stem ? conv("conv1", x, 64, 3, 1) : conv("conv1", x, 64, 7, 2);
  x = relu(batch_norm("bn1", x));
  if (!model.small_stem) x = max_pool2d(x, {.size = 3, .stride = 2, .pad = 1});
  for (int stage = 1, channels = 64; stage <= 4; ++stage, channels *= 2) {
    x = basic_block(fmt::format("layer{}.0", stage), x, channels, stage == 1 ? 1 : 2);
    x = basic_block(fmt::format("layer{}.1", stage), x, channels, 1);
  }
  return linear("fc", global_average_pool(x), model.classes);
}

}  // namespace

std::vector<Architecture> resnet_models() { return {{"resnet18", resnet18, {"--small-stem"}}}; }

}  // namespace ddp
