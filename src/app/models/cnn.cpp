#include "app/models/models.h"

namespace ddp {
namespace {

// Sequential(Conv2d, ReLU, MaxPool2d, Conv2d, ReLU, MaxPool2d, Flatten, Linear, ReLU, Linear)
Variable cnn(Variable x, const ModelDescription& model, const Recipe& recipe) {
  x = max_pool2d(relu(conv2d("net.0", x, 16, {.size = 3, .pad = 1})), {.size = 2, .stride = 2});
  x = max_pool2d(relu(conv2d("net.3", x, 32, {.size = 3, .pad = 1})), {.size = 2, .stride = 2});
  x = dropout(relu(linear("net.7", flatten(x), 128)), recipe.dropout);
  return linear("net.9", x, model.classes);
}

}  // namespace

std::vector<Architecture> cnn_models() { return {{"cnn", cnn, {"--dropout"}}}; }

}  // namespace ddp
