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
      squared_norm_(backend.make<float>()) {
  if (shards_.empty()) shards_ = {{0, model.layout().size()}};
  size_t floats = 0;
  for (const Shard shard : shards_) floats += shard.floats;
  floats = std::max<size_t>(floats, 1);  // a rank's shards may all be empty
  if (rule.moments() > 0) first_moment_ = backend.make<float>(floats);
  if (rule.moments() > 1) second_moment_ = backend.make<float>(floats);
  if (rule.decay_all) return;
  std::vector<uint8_t> exempt;
  for (const auto& parameter : model.layout().parameters()) {
    exempt.resize(parameter.end / kParameterBlock, parameter.decays ? 0 : 1);
  }
  exempt_ = std::static_pointer_cast<float>(backend.allocate(exempt.size()));
  backend.upload(exempt_.get(), exempt.data(), exempt.size());
}

Tensor Optimizer::gradients_of(Shard shard) const {
  return blocks_of(model_.gradients_and_loss().data() + shard.offset, shard.floats);
}

Tensor Optimizer::squared_norm_in(OpList& step) const {
  return step.make({nullptr, {1}}, {.array = &squared_norm_});
}

void Optimizer::record_clipping(OpList& step) const {
  if (!clips()) return;
  step.ops.emplace_back(
      SumSquares{model_.gradients_in(step, {0, model_.layout().size()}), squared_norm_in(step)});
}

void Optimizer::record_clipping_of_shards(OpList& step, const Collective& all_reduce) const {
  if (!clips()) return;
  for (size_t i = 0; i < shards_.size(); ++i) {
    step.ops.emplace_back(SumSquares{model_.gradients_in(step, shards_[i]), squared_norm_in(step),
                                     /*accumulate=*/i > 0});
  }
  step.ops.emplace_back(all_reduce);
}

void Optimizer::record_update(OpList& step) const {
  size_t done = 0;  // a moment holds the shards end to end
  for (const Shard shard : shards_) {
    Update update{.rule = rule_,
                  .weights = model_.weights_in(step, shard),
                  .gradients = model_.gradients_in(step, shard)};
    if (rule_.moments() > 0) update.first_moment = step.blocks(first_moment_, done, shard.floats);
    if (rule_.moments() > 1) update.second_moment = step.blocks(second_moment_, done, shard.floats);
    if (!rule_.decay_all) {
      update.exempt = step.make({nullptr, {update.weights.count()}, Tensor::u8},
                                {.array = &exempt_, .offset = shard.offset / kParameterBlock});
    }
    if (clips()) update.squared_norm = squared_norm_in(step);
    update.bf16_weights = model_.bf16_weights_in(step, shard);
    step.ops.emplace_back(update);
    done += shard.floats;
  }
}

void Optimizer::copy_shards(float* moment, bool to_gradients) const {
  for (const Shard shard : shards_) {
    const Tensor own = blocks_of(moment, shard.floats);
    moment += shard.floats;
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

Arrays Optimizer::moment_arrays() const {
  Arrays arrays;
  for (const auto& [prefix, moment] : moments())
    arrays.emplace_back(moment, model_.layout().size());
  return arrays;
}

StateDict Optimizer::state_dict(const Downloader& download, const Move& gather) const {
  StateDict tensors;
  for (const auto& [prefix, moment] : moments()) {
    for (auto [name, tensor] : model_.layout().export_tensors(
             download, gather ? model_.gradients_and_loss().data() : moment)) {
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
