#include "nn/optimizer.h"

#include "util/error.h"

namespace ddp {

Optimizer::Optimizer(Backend& backend, const Model& model, UpdateRule rule)
    : backend_(backend), model_(model), rule_(rule), clip_factor_(backend.make<float>()) {
  const bool adam = rule.kind != UpdateRule::sgd;
  if (adam || rule.momentum != 0) first_moment_ = backend.make<float>(model.layout().size());
  if (adam) second_moment_ = backend.make<float>(model.layout().size());
  if (!rule.decay_all) exempt_ = backend.make<uint8_t>(model.layout().size() / kParameterBlock);
  if (!exempt_) return;
  std::vector<uint8_t> exempt;
  for (const auto& parameter : model.layout().parameters()) {
    exempt.resize(parameter.end / kParameterBlock, parameter.decays ? 0 : 1);
  }
  backend.upload(exempt_.get(), exempt.data(), exempt.size());
}

void Optimizer::step(const StepState* state) {
  const auto count = static_cast<int>(model_.layout().size() / kParameterBlock);
  const auto blocks = [&](float* array) { return blocks_of(array, model_.layout().size()); };
  const Tensor gradients = blocks(model_.gradients_and_loss().data());
  if (rule_.max_norm != 0) backend_.run(Clip{rule_.max_norm, gradients, {clip_factor_.get(), {1}}});
  backend_.run(Update{rule_, state, blocks(model_.weights()), gradients,
                      blocks(first_moment_.get()), blocks(second_moment_.get()),
                      exempt_ ? Tensor(exempt_.get(), {count}, Tensor::u8) : Tensor()});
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
