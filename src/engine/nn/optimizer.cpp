#include "engine/nn/optimizer.h"

#include <utility>

#include "engine/core/error.h"

namespace ddp {

Optimizer::Optimizer(Backend& backend, const Model& model, UpdateRule rule,
                     std::vector<Shard> shards)
    : backend_(backend),
      model_(model),
      rule_(rule),
      shards_(std::move(shards)),
      clip_factor_(backend.make<float>()) {
  if (shards_.empty()) shards_ = {{0, model.layout().size()}};
  size_t floats = 0;
  for (const Shard shard : shards_) floats += shard.floats;
  floats = std::max<size_t>(floats, 1);  // a rank's shards may all be empty
  const bool adam = rule.kind != UpdateRule::sgd;
  if (adam || rule.momentum != 0) first_moment_ = backend.make<float>(floats);
  if (adam) second_moment_ = backend.make<float>(floats);
  if (!rule.decay_all) exempt_ = backend.make<uint8_t>(model.layout().size() / kParameterBlock);
  if (!exempt_) return;
  std::vector<uint8_t> exempt;
  for (const auto& parameter : model.layout().parameters()) {
    exempt.resize(parameter.end / kParameterBlock, parameter.decays ? 0 : 1);
  }
  backend.upload(exempt_.get(), exempt.data(), exempt.size());
}

Tensor Optimizer::gradients_of(Shard shard) const {
  return blocks_of(model_.gradients_and_loss().data() + shard.offset, shard.floats);
}

void Optimizer::step(const StepState* state) {
  if (clips())
    backend_.run(
        Clip{rule_.max_norm, gradients_of({0, model_.layout().size()}), {clip_factor_.get(), {1}}});
  update(state);
}

void Optimizer::step_on_shards(const StepState* state,
                               const std::function<void(float*)>& all_reduce) {
  const auto clip = [&](Shard shard) {
    return Clip{rule_.max_norm, gradients_of(shard), {clip_factor_.get(), {1}}};
  };
  if (clips()) {
    for (const Shard& shard : shards_)
      backend_.run(SumSquares{clip(shard), &shard != shards_.data()});
    all_reduce(clip_factor_.get());
    for (const Shard shard : shards_) backend_.run(ClipBySquares{clip(shard)});
  }
  update(state);
}

void Optimizer::update(const StepState* state) {
  for (size_t kept = 0; const Shard shard : shards_) {
    const auto blocks = [&](float* array, size_t offset) {
      return array != nullptr ? blocks_of(array + offset, shard.floats) : Tensor();
    };
    const Tensor exempt =
        exempt_ ? Tensor(exempt_.get() + shard.offset / kParameterBlock,
                         {static_cast<int>(shard.floats / kParameterBlock)}, Tensor::u8)
                : Tensor();
    backend_.run(Update{rule_, state, blocks(model_.weights(), shard.offset), gradients_of(shard),
                        blocks(first_moment_.get(), kept), blocks(second_moment_.get(), kept),
                        exempt});
    kept += shard.floats;
  }
}

void Optimizer::copy_shards(float* moment, bool to_gradients) const {
  for (const Shard shard : shards_) {
    const Tensor own = blocks_of(std::exchange(moment, moment + shard.floats), shard.floats);
    backend_.run(to_gradients ? CopyBlocks{own, gradients_of(shard)}
                              : CopyBlocks{gradients_of(shard), own});
  }
}

std::map<std::string, float*> Optimizer::moments() const {
  if (second_moment_)
    return {{"exp_avg.", first_moment_.get()}, {"exp_avg_sq.", second_moment_.get()}};
  if (first_moment_) return {{"momentum_buffer.", first_moment_.get()}};
  return {};
}

StateDict Optimizer::state_dict(const Move& gather) const {
  StateDict tensors;
  for (const auto& [prefix, moment] : moments()) {
    for (auto [name, tensor] : model_.layout().export_tensors(
             backend_, gather ? model_.gradients_and_loss().data() : moment)) {
      if (gather) {
        tensor.read = [gather, moment = moment, read = tensor.read](int64_t first,
                                                                    std::span<float> values) {
          gather(moment);
          read(first, values);
        };
      }
      tensors[prefix + name] = tensor;
    }
  }
  return tensors;
}

void Optimizer::load_state_dict(StateDict tensors, const Move& scatter) {
  for (const auto& [prefix, moment] : moments()) {
    const StateDict own = take_under(prefix, tensors);
    if (own.empty()) throw bad_input("it has no {}* for the optimizer", prefix);
    model_.layout().import_tensors(backend_, own,
                                   scatter ? model_.gradients_and_loss().data() : moment);
    if (scatter) scatter(moment);
  }
  if (!tensors.empty()) {
    throw bad_input("its tensor {} has no place in the optimizer", tensors.begin()->first);
  }
}

}  // namespace ddp
