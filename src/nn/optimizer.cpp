#include "nn/optimizer.h"

#include "util/error.h"

namespace ddp {

Optimizer::Optimizer(Backend& backend, const Model& model, UpdateRule rule)
    : backend_(backend), model_(model), rule_(rule) {
  const bool adam = rule.kind != UpdateRule::sgd;
  if (adam || rule.momentum != 0) first_moment_ = backend.make<float>(model.layout().size());
  if (adam) second_moment_ = backend.make<float>(model.layout().size());
}

void Optimizer::step(const StepState* state) {
  float* gradients = model_.gradients_and_loss().data();
  if (rule_.max_norm != 0) backend_.clip(gradients, model_.layout().size(), rule_.max_norm);
  backend_.update(rule_,
                  {.weights = model_.weights(),
                   .gradients = gradients,
                   .first_moment = first_moment_.get(),
                   .second_moment = second_moment_.get(),
                   .size = model_.layout().size()},
                  state);
}

std::map<std::string, float*> Optimizer::moments() const {
  if (second_moment_)
    return {{"exp_avg.", first_moment_.get()}, {"exp_avg_sq.", second_moment_.get()}};
  if (first_moment_) return {{"momentum_buffer.", first_moment_.get()}};
  return {};
}

StateDict Optimizer::state_dict() const {
  StateDict tensors;
  for (const auto& [prefix, moment] : moments()) {
    put_under(prefix, model_.layout().export_tensors(backend_, moment), tensors);
  }
  return tensors;
}

void Optimizer::load_state_dict(StateDict tensors) {
  for (const auto& [prefix, moment] : moments()) {
    const StateDict own = take_under(prefix, tensors);
    if (own.empty()) throw bad_input("it has no {}* for the optimizer", prefix);
    model_.layout().import_tensors(backend_, own, moment);
  }
  if (!tensors.empty()) {
    throw bad_input("its tensor {} has no place in the optimizer", tensors.begin()->first);
  }
}

}  // namespace ddp
