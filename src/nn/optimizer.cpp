#include "nn/optimizer.h"

namespace ddp {

Optimizer::Optimizer(Backend& backend, const Model& model, UpdateRule rule)
    : backend_(backend), model_(model), rule_(rule) {
  const bool adam = rule.kind != UpdateRule::sgd;
  if (adam || rule.momentum != 0) first_moment_ = backend.make<float>(model.layout().size());
  if (adam) second_moment_ = backend.make<float>(model.layout().size());
}

void Optimizer::step(const StepState* state) {
  backend_.update(rule_,
                  {.weights = model_.weights(),
                   .gradients = model_.gradients_and_loss().data(),
                   .first_moment = first_moment_.get(),
                   .second_moment = second_moment_.get(),
                   .size = model_.layout().size()},
                  state);
}

Tensors Optimizer::state_dict() const {
  Tensors tensors;
  const auto add = [&](const std::string& prefix, const float* moment) {
    if (moment == nullptr) return;
    for (auto& [name, tensor] : model_.layout().export_tensors(backend_, moment)) {
      tensors[prefix + name] = std::move(tensor);
    }
  };
  add(rule_.kind == UpdateRule::sgd ? "momentum_buffer." : "exp_avg.", first_moment_.get());
  add("exp_avg_sq.", second_moment_.get());
  return tensors;
}

}  // namespace ddp
