#include "app/models/models.h"

namespace ddp {
namespace {

Variable linear_model(Variable x, const ModelDescription& model, const Recipe& /*recipe*/) {
  return linear("net", flatten(x), model.classes);
}

// Sequential(Linear, ReLU, ..., Linear), in which each ReLU takes an index too.
Variable mlp(Variable x, const ModelDescription& model, const Recipe& recipe) {
  x = flatten(x);
  int index = 0;
  for (const int width : model.hidden) {
    x = dropout(relu(linear(fmt::format("net.{}", index), x, width)), recipe.dropout);
    index += 2;
  }
  return linear(fmt::format("net.{}", index), x, model.classes);
}

}  // namespace

std::vector<Architecture> dense_models() {
  return {{"linear", linear_model}, {"mlp", mlp, {"--hidden", "--dropout"}}};
}

}  // namespace ddp
