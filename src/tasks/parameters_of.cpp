#include "tasks/parameters_of.h"

#include "config/table.h"
#include "models/models.h"
#include "tasks/classification.h"
#include "tasks/masked_language.h"
#include "util/error.h"
#include "util/text.h"

namespace ddp {

std::vector<ParameterLayout::Parameter> parameters_of(ModelDescription description) {
  if (reads_text(description))
    return Outline(MaskedLanguage(with_berts_sizes(description), {}).as_forward()).parameters();
  const int unit = 16 * std::max(description.patch_size, 1);  // which any model's patches divide
  const int side = (224 + unit - 1) / unit * unit;
  description.input = {3, side, side};
  description.classes = 1;
  return Outline(Classification(description, {}).as_forward()).parameters();
}

std::string head_prefix(const ModelDescription& description) {
  const std::string last = parameters_of(description).back().name;
  return last.substr(0, last.rfind('.') + 1);
}

void check_model(const ModelDescription& description, const Recipe& recipe) {
  const auto parameters = parameters_of(description);
  if (recipe.freeze.empty()) return;
  const auto frozen_count = [&](const std::string& list) {
    return std::ranges::count_if(parameters, frozen_by(list, description),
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

std::function<bool(const std::string&)> frozen_by(const std::string& list,
                                                  const ModelDescription& description) {
  const Texts prefixes = list.empty() ? Texts() : items_of(list);
  const std::string head =
      std::ranges::count(prefixes, "backbone") > 0 ? head_prefix(description) : "";
  return [=](const std::string& name) {
    return !name.starts_with(head) ||
           std::ranges::any_of(prefixes, [&](auto& prefix) { return name.starts_with(prefix); });
  };
}

}  // namespace ddp
