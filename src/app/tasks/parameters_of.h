// What a model's parameters are called, and which of them are trained.
#pragma once

#include "app/settings/settings.h"
#include "engine/nn/model.h"

namespace ddp {

// In the model's order. Their names do not depend on the data, which need not be known yet.
std::vector<ParameterLayout::Parameter> parameters_of(ModelDescription description);

// The tensors of the last layer are this, and then "weight" or "bias".
std::string head_prefix(const ModelDescription& description);

// Refuses sizes that make no model, and a --freeze that names nothing, or leaves nothing to train.
void check_model(const ModelDescription& description, const Recipe& recipe);

// Tells a tensor's name by the prefixes of --freeze. A prefix never ends inside a number.
std::function<bool(const std::string&)> frozen_by(const Recipe& recipe,
                                                  const ModelDescription& description);

// The largest modules of which nothing is trained, such as conv1 and layer1.0.
Texts frozen_modules(const Model& model);

}  // namespace ddp
