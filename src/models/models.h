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
  std::string type{};   // for --model-type, where it is a variant of another with that name
  std::function<std::string(const ModelDescription&, const Recipe&)> remark{};  // when a run starts
};

std::vector<Architecture> architectures();

inline Architecture architecture_of(const ModelDescription& description) {
  for (const Architecture& each : architectures()) {
    if (each.name == description.model && each.type == description.model_type) return each;
  }
  throw bad_input(
      "--model {} has no --model-type {}. Give --model vit with its sizes, or a folder with a "
      "ViT's config.json.",
      description.model, description.model_type);
}

// For a setting whose default depends on the model.
template <class Number>
Number given_or(Number setting, Number otherwise) {
  return setting != 0 ? setting : otherwise;
}

}  // namespace ddp
