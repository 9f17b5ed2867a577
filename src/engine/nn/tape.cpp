#include "engine/nn/tape.h"

#include <algorithm>
#include <utility>

namespace ddp {

Tensor Tape::padded(Tensor shape) const {
  const bool pads = backend_ != nullptr && shape.takes_padding();
  return shape.with_stride(pads ? backend_->row_stride(shape.cols()) : shape.cols());
}

Variable Tape::untrained(const ParameterLayout::Parameter& wanted, ParameterLayout& layout,
                         const std::shared_ptr<float>& array) {
  const auto placed = layout.add(wanted, padded(wanted.at(nullptr)).stride);
  Variable& known = named_[{&layout, wanted.name}];
  if (!known)
    known = {list_.make(placed.at(nullptr), {.array = &array, .offset = placed.offset}), this};
  return known;
}

Variable Tape::parameter(ParameterLayout::Parameter wanted) {
  if (is_another_model_) return untrained(wanted, arrays_.constant_layout, arrays_.constants);
  wanted.number = static_cast<int>(parameter_names_.size());
  parameter_names_.insert(wanted.name);
  if (is_frozen(wanted.name)) return untrained(wanted, arrays_.frozen_layout, arrays_.frozen);

  const auto placed = arrays_.layout.add(wanted, padded(wanted.at(nullptr)).stride);
  Variable& weight = named_[{&arrays_.layout, wanted.name}];
  if (weight) return weight;
  Storage storage{.array = &arrays_.weights, .offset = placed.offset, .end = placed.end};
  weight = {list_.make(placed.at(nullptr), storage), this};
  if (!training) return weight;
  storage.array = &arrays_.gradients;
  storage.gradient_of = &Storage::of(weight);
  gradients_[weight.data] = list_.make(weight, storage);
  need_gradients_.insert(weight.data);
  return weight;
}

Tensor Tape::buffer(ParameterLayout::Parameter wanted) {
  return is_another_model_ ? parameter(std::move(wanted))
                           : untrained(wanted, arrays_.buffer_layout, arrays_.buffers);
}

Variable Tape::without_training(const std::function<Variable()>& forward) {
  const bool was_training = training;
  training = false;
  is_another_model_ = true;
  const Variable y = forward();
  is_another_model_ = false;
  training = was_training;
  return y;
}

Variable Tape::input(std::initializer_list<int> shape, Tensor::Type type) {
  return {list_.make(padded({nullptr, shape, type}), {.per_sample = true}), this};
}

Variable Tape::like_with_cols(Tensor x, int cols) {
  x.shape[3] = cols;
  return like(padded(x));
}

Tensor Tape::loss(int terms) {
  arrays_.loss_floats = std::max(arrays_.loss_floats, 1 + terms);
  return {loss_.data, {1 + terms}};
}

// What an operation writes needs a gradient if anything that it reads does.
void Tape::run(Op op) {
  Signature signature = op.signature();
  const bool is_differentiated = std::ranges::any_of(
      signature, [&](const Signature::Argument& each) { return needs_gradient(*each.tensor); });
  for (const Signature::Argument& argument : signature) {
    if (is_differentiated && argument.access == Signature::kWrite)
      need_gradients_.insert(argument.tensor->data);
  }
  list_.ops.push_back(op);
}

Variable Tape::record(const Op& forward, Variable y, std::function<void(Tensor)> backward) {
  run(forward);
  layers_.emplace_back(y, std::move(backward));
  return y;
}

Tensor Tape::new_gradient_of(Tensor x) {
  const Tensor dx = like(x);
  Storage::of(dx).gradient_of = &Storage::of(x);
  return dx;
}

Tensor Tape::gradient(Tensor x) { return to_add_.emplace_back(x, new_gradient_of(x)).second; }

Tensor Tape::gradient_if_needed(Tensor x) { return needs_gradient(x) ? gradient(x) : Tensor(); }

Gradient Tape::weight_gradient(Tensor weight) {
  if (!weight) return {};
  if (!is_trained(weight)) return {gradient(weight)};  // it is computed, or frozen
  Gradient place{weight};                              // which may be another view of the parameter
  place.data = gradients_.at(weight.data).data;
  place.accumulate = written_gradients_.contains(weight.data);
  written_gradients_.insert(weight.data);
  return place;
}

std::pair<Gradient, Gradient> Tape::weight_gradients(Tensor weight, Tensor bias) {
  if (!needs_gradient(weight) && !needs_gradient(bias)) return {};
  return {weight_gradient(weight), weight_gradient(bias)};
}

// A gradient is never changed once written, since a sum's backward gives the same one to both
// terms.
void Tape::add_gradient(Tensor x, Tensor dx) {
  if (!needs_gradient(x)) return;
  if (is_trained(x)) return run(Accumulate{.term = dx, .to = weight_gradient(x)});
  const auto [sum, is_first] = gradients_.emplace(x.data, dx);
  if (is_first) return;
  const Add add{.a = sum->second, .b = dx, .y = new_gradient_of(x)};
  run(add);
  sum->second = add.y;
}

OpList Tape::finish() {
  Storage::of(loss_).offset = arrays_.layout.size();
  Storage::of(loss_).end = arrays_.layout.size() + arrays_.loss_floats;
  for (; !layers_.empty(); layers_.pop_back()) {
    const auto& [y, backward] = layers_.back();
    if (const auto dy = gradients_.find(y.data); dy != gradients_.end()) backward(dy->second);
    for (const auto& [x, dx] : to_add_) add_gradient(x, dx);
    to_add_.clear();
  }
  return std::move(list_);
}

}  // namespace ddp
