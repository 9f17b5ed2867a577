#include "app/tasks/parameters_of.h"

#include "app/models/models.h"
#include "app/settings/table.h"
#include "app/tasks/classification.h"
#include "app/tasks/masked_language.h"
#include "app/util/strings.h"
#include "engine/core/error.h"

namespace ddp {

std::vector<ParameterLayout::Parameter> parameters_of(ModelDescription description) {
  if (reads_text(description))
    return ModelSummary(MaskedLanguage(with_berts_sizes(description), {}).as_forward())
        .parameters();
  const int unit = 16 * std::max(description.patch_size, 1);  // which any model's patches divide
  const int side = (224 + unit - 1) / unit * unit;
  description.input = {3, side, side};
  description.classes = 1;
  return ModelSummary(Classification(description, {}).as_forward()).parameters();
}

std::string head_prefix(const ModelDescription& description) {
  const std::string last = parameters_of(description).back().name;
  return last.substr(0, last.rfind('.') + 1);
}

void check_model(const ModelDescription& description, const Recipe& recipe) {
  const auto parameters = parameters_of(description);
  if (recipe.freeze.empty()) return;
  const auto frozen_count = [&](const std::string& list) {
    Recipe only_those = recipe;
    only_those.freeze = list;
    return std::ranges::count_if(parameters, frozen_by(only_those, description),
                                 &ParameterLayout::Parameter::name);
  };
  for (const std::string& prefix : items_of(recipe.freeze)) {
    if (frozen_count(prefix) > 0) continue;
    throw bad_input(
        "--freeze {} names no parameter of {}. Give the start of a name such as {} or {}.",
        printable(prefix), description.model, parameters.front().name, parameters.back().name);
  }
  if (frozen_count(recipe.freeze) == std::ssize(parameters)) {
    throw bad_input("--freeze {} leaves nothing to train. Leave out the head, {}*.",
                    printable(recipe.freeze), head_prefix(description));
  }
}

std::function<bool(const std::string&)> frozen_by(const Recipe& recipe,
                                                  const ModelDescription& description) {
  const Texts prefixes = recipe.freeze.empty() ? Texts() : items_of(recipe.freeze);
  const std::string head =
      std::ranges::count(prefixes, "backbone") > 0 ? head_prefix(description) : "";
  return [prefixes, head, within_numbers = recipe.freezes_within_numbers](const std::string& name) {
    const auto is_digit = [&](size_t i) { return name[i] >= '0' && name[i] <= '9'; };
    const auto is_start = [&](const std::string& prefix) {
      return name.starts_with(prefix) &&
             (within_numbers || !is_digit(prefix.size() - 1) || !is_digit(prefix.size()));
    };
    return !name.starts_with(head) || std::ranges::any_of(prefixes, is_start);
  };
}

Texts frozen_modules(const Model& model) {
  const auto modules_of = [](const std::string& name) {
    Texts outermost_first;
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1))
      outermost_first.push_back(name.substr(0, dot));
    outermost_first.push_back(name);
    return outermost_first;
  };
  std::set<std::string> trained;
  for (const auto& parameter : model.layout().parameters()) {
    for (const std::string& module : modules_of(parameter.name)) trained.insert(module);
  }
  Texts frozen;
  for (const auto& parameter : model.frozen_layout().parameters()) {
    const Texts modules = modules_of(parameter.name);
    const auto whole = std::ranges::find_if(modules, [&](auto& m) { return !trained.contains(m); });
    if (frozen.empty() || frozen.back() != *whole) frozen.push_back(*whole);
  }
  return frozen;
}

}  // namespace ddp
