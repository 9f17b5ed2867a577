#include "engine/nn/model.h"

#include <algorithm>

#include "engine/ops/arguments.h"
#include "engine/ops/fusion.h"

namespace ddp {

Forward evaluation_only(const Forward& forward) {
  return [=](Tape& tape) { return tape.training ? Tensor() : forward(tape); };
}

Outline::Outline(const Forward& forward) {
  Tape tape(arrays, /*micro_batch_size=*/1, /*training=*/false);
  forward(tape);
  multiply_adds = tape.multiply_adds;
}

std::vector<ParameterLayout::Parameter> Outline::parameters() const {
  std::vector<ParameterLayout::Parameter> all = arrays.layout.parameters();
  std::ranges::copy(arrays.frozen_layout.parameters(), std::back_inserter(all));
  std::ranges::sort(all, {}, &ParameterLayout::Parameter::number);
  return all;
}

bool Outline::is_dense() const {
  const auto is_filter = [](const auto& parameter) { return parameter.shape.size() == 4; };
  return arrays.buffer_layout.size() == 0 && std::ranges::none_of(parameters(), is_filter);
}

Model::Model(Backend& backend, const Forward& forward, int micro_batch_size,
             std::optional<double> ema_decay)
    : backend_(backend),
      ema_decay_(ema_decay),
      training_{{arrays_, micro_batch_size, /*training=*/true, backend.product_type()}},
      evaluation_{{evaluated_, micro_batch_size, /*training=*/false, backend.product_type()}} {
  for (Recording* each : {&training_, &evaluation_}) each->output = forward(each->tape);
  if (evaluation_.output) Storage::of(evaluation_.output).is_output = true;
  for (Recording* each : {&training_, &evaluation_}) {
    each->ops = each->tape.finish();
    backend.rewrite(each->ops);
    pool_.assign(each->ops);
  }
  // A gradient is final once no later operation writes it, or any behind it.
  final_from_.resize(training_.ops.size());
  for (size_t i = final_from_.size(), unfinished = 0; i-- > 0;) {
    final_from_[i] = unfinished;
    for (const Tensor& tensor : tensors_of(training_.ops[i])) {
      unfinished = std::max(unfinished, Storage::of(tensor).end);
    }
  }
  pool_.allocate(backend);
  arrays_.weights = backend.make<float>(layout().size() + 1);
  arrays_.gradients =
      backend.make<float>(layout().size() + kParameterBlock);  // the last for the loss
  const auto make = [&](const ParameterLayout& of) {
    return of.size() > 0 ? backend.make<float>(of.size()) : nullptr;
  };
  arrays_.buffers = make(arrays_.buffer_layout);
  average_.frozen = arrays_.frozen = make(arrays_.frozen_layout);
  arrays_.constants = make(arrays_.constant_layout);
  average_.weights = make(average_.layout);
  average_.buffers = make(average_.buffer_layout);
}

void Model::replay(Op op, const MicroBatch& batch) {
  if (!batch.is_first) {
    // A computed weight's gradient starts anew, as an activation's does.
    for_each_argument<Gradient>(op,
                                [](Gradient& to) { to.accumulate |= Storage::of(to).end != 0; });
  }
  for_each_argument<Tensor>(op, [&](Tensor& tensor) { tensor = located(tensor, batch); });
  for_each_argument<MicroBatch>(op, [&](MicroBatch& own) { own = batch; });
  backend_.run(op);
}

void Model::backpropagate(const MicroBatch& batch, const std::function<void(size_t)>& finished) {
  size_t told = layout().size();
  for (size_t i = 0; i < training_.ops.size(); ++i) {
    replay(training_.ops[i], batch);
    if (final_from_[i] < told) finished(told = final_from_[i]);
  }
}

Tensor Model::evaluate(const MicroBatch& batch) {
  for (const Op& op : evaluation_.ops) replay(op, batch);
  return located(evaluation_.output, batch);
}

void Model::move_average() {
  const auto move = [&](float* values, float* average, size_t count) {
    if (count == 0) return;
    backend_.run(MoveAverage{static_cast<float>(1 - ema_decay_.value_or(0)),
                             blocks_of(values, count), blocks_of(average, count)});
  };
  move(weights(), average_.weights.get(), average_.layout.size());
  move(arrays_.buffers.get(), average_.buffers.get(), average_.buffer_layout.size());
}

std::vector<std::span<float>> Model::arrays() const {
  return {{weights(), layout().size()},
          {arrays_.buffers.get(), arrays_.buffer_layout.size()},
          {arrays_.frozen.get(), arrays_.frozen_layout.size()},
          {average_.weights.get(), average_.layout.size()},
          {average_.buffers.get(), average_.buffer_layout.size()}};
}

std::vector<std::span<float>> Model::replicated_arrays() const {
  return {{weights(), layout().size()},
          {arrays_.frozen.get(), arrays_.frozen_layout.size()},
          {arrays_.constants.get(), arrays_.constant_layout.size()},
          {average_.weights.get(), average_.layout.size()}};
}

bool Model::can_fuse_sgd() const {
  Ops trial = training_.ops;
  return frozen_layout().size() == 0 && loss_floats() == 1 && ddp::fuse_sgd(trial);
}

void Model::fuse_sgd() { ddp::fuse_sgd(training_.ops); }

StateDict Model::random_state_dict(uint64_t seed) const {
  StateDict tensors = layout().random_tensors(seed);
  tensors.merge(arrays_.buffer_layout.random_tensors(seed));
  tensors.merge(frozen_layout().random_tensors(seed));
  return tensors;
}

// Counts are not averaged.
StateDict Model::average_state_dict() const {
  StateDict tensors = average_.export_tensors(backend_);
  for (const auto& [name, tensor] : ema_decay_ ? state_dict() : StateDict()) {
    if (tensor.is_count) tensors[name] = tensor;
  }
  return tensors;
}

void Model::load_constants(const StateDict& tensors) {
  arrays_.constant_layout.import_tensors(backend_, tensors, arrays_.constants.get());
}

void Model::load_state_dict(const StateDict& tensors, const StateDict& average) {
  arrays_.import_tensors(backend_, tensors);
  if (ema_decay_) average_.import_tensors(backend_, average.empty() ? tensors : average);
}

}  // namespace ddp
