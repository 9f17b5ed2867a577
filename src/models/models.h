// Each other file here is a family of models. The build collects NAME_models() from each NAME.cpp.
#pragma once

#include <set>

#include "nn/layers.h"
#include "settings.h"

namespace ddp {

struct Architecture {
  using Defaults = std::map<std::string, std::string>;

  std::string name;  // for --model
  // From images to logits, under the names that the PyTorch twin gives its tensors.
  std::function<Variable(Variable x, const ModelDescription& model, const Recipe& recipe)> forward;
  std::set<std::string> flags{};  // those that it takes, of the ones that not all models do
  Defaults defaults{};  // of the recipe, by their flags, where they differ from settings.inc
};

std::vector<Architecture> architectures();

// For a setting whose default depends on the model.
template <class Number>
Number given_or(Number setting, Number otherwise) {
  return setting != 0 ? setting : otherwise;
}

}  // namespace ddp
