#include "engine/nn/tape.h"

#include <algorithm>

#include "engine/ops/arguments.h"

namespace ddp {

Variable Tape::make(Tensor shape, Storage storage) {
  shape.data = &storage_.emplace_back(storage);
  return {shape, this};
}

Variable Tape::fixed(ParameterLayout::Parameter wanted, ParameterLayout& layout,
                     const std::shared_ptr<float>& array) {
  const auto placed = layout.add(std::move(wanted));
  return make(placed.at(nullptr), {.array = &array, .offset = placed.offset, .is_written = true});
}

Variable Tape::parameter(ParameterLayout::Parameter wanted) {
  if (is_another_model_) return fixed(wanted, arrays_.constant_layout, arrays_.constants);
  wanted.number = static_cast<int>(parameters_.size());
  Variable& weight = parameters_[wanted.name];
  if (is_frozen(wanted.name)) return weight = fixed(wanted, arrays_.frozen_layout, arrays_.frozen);
  const auto placed = arrays_.layout.add(std::move(wanted));
  if (weight) return weight;
  const Tensor shape = placed.at(nullptr);
  return weight = make(shape,
                       {.array = &arrays_.weights,
                        .offset = placed.offset,
                        .is_written = true,
                        .needs_gradient = training,
                        .gradient = make(shape, {&arrays_.gradients, placed.offset, placed.end})});
}

Tensor Tape::buffer(ParameterLayout::Parameter wanted) {
  return is_another_model_ ? parameter(std::move(wanted))
                           : fixed(std::move(wanted), arrays_.buffer_layout, arrays_.buffers);
}

Variable Tape::without_training(const std::function<Variable()>& forward) {
  const bool was_training = std::exchange(training, false);
  is_another_model_ = true;
  const Variable y = forward();
  is_another_model_ = false;
  training = was_training;
  return y;
}

Variable Tape::input(std::initializer_list<int> shape, Tensor::Type type) {
  return make({nullptr, shape, type}, {.per_sample = true});
}

// What an operation writes needs a gradient if anything that it reads does.
void Tape::run(Op op) {
  const std::vector<Tensor> tensors = tensors_of(op);
  const bool needs_gradient =
      std::ranges::any_of(tensors, [](Tensor t) { return Storage::of(t).needs_gradient; });
  for (const Tensor tensor : tensors) {
    Storage& storage = Storage::of(tensor);
    if (!std::exchange(storage.is_written, true)) storage.needs_gradient = needs_gradient;
  }
  ops_.push_back(op);
}

Variable Tape::record(const Op& forward, Variable y, std::function<void(Tensor)> backward) {
  run(forward);
  layers_.emplace_back(y, std::move(backward));
  return y;
}

Tensor Tape::gradient(Tensor x) { return to_add_.emplace_back(x, like(x)).second; }

Tensor Tape::gradient_if_needed(Tensor x) {
  return Storage::of(x).needs_gradient ? gradient(x) : Tensor();
}

Gradient Tape::weight_gradient(Tensor weight) {
  if (!weight) return {};
  if (Storage::of(weight).array != &arrays_.weights)
    return {gradient(weight)};  // it is computed, or frozen
  Tensor place = weight;        // which may be another view of the parameter
  place.data = Storage::of(weight).gradient.data;
  return {place, /*accumulate=*/std::exchange(Storage::of(place).is_written, true)};
}

std::pair<Gradient, Gradient> Tape::weight_gradients(Tensor weight, Tensor bias) {
  if (!Storage::of(weight).needs_gradient && !(bias && Storage::of(bias).needs_gradient)) return {};
  return {weight_gradient(weight), weight_gradient(bias)};
}

// A gradient is never changed once written, since a sum's backward gives the same one to both
// terms.
void Tape::add_gradient(Tensor x, Tensor dx) {
  Storage& storage = Storage::of(x);
  if (!storage.needs_gradient) return;
  if (storage.array == &arrays_.weights) return run(Accumulate{dx, weight_gradient(x)});
  if (dx.type != x.type) {
    const Cast cast{dx, like(x)};
    run(cast);
    dx = cast.y;
  }
  const Tensor earlier = std::exchange(storage.gradient, dx);
  if (earlier) run(Add{earlier, dx, storage.gradient = like(x)});
}

Ops Tape::finish() {
  loss_.offset = arrays_.layout.size();
  loss_.end = loss_.offset + arrays_.loss_floats;
  for (; !layers_.empty(); layers_.pop_back()) {
    const auto& [y, backward] = layers_.back();
    if (const Tensor dy = Storage::of(y).gradient) backward(dy);
    for (const auto& [x, dx] : std::exchange(to_add_, {})) add_gradient(x, dx);
  }
  return std::move(ops_);
}

}  // namespace ddp
