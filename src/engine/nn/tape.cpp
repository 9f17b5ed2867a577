#include "engine/nn/tape.h"

#include <algorithm>
#include <utility>

#include "engine/nn/chains.h"

namespace ddp {

Tensor Tape::padded(Tensor shape) const {
  const bool pads = backend_ != nullptr && shape.takes_padding();
  return shape.with_stride(pads ? backend_->row_stride(shape.cols()) : shape.cols());
}

Variable Tape::place(const std::vector<ParameterLayout::Parameter>& parts, ParameterLayout& layout,
                     const std::shared_ptr<float>& array,
                     const std::shared_ptr<float>* bf16_array) {
  const auto placed = layout.add(parts, padded(ParameterLayout::stacked(parts).at(nullptr)).stride);
  Variable& known = named_[{&layout, placed.name}];
  if (known) return known;
  const Storage storage{.array = &array,
                        .offset = placed.offset,
                        .end = &layout == &arrays_.layout ? placed.end : 0,
                        .bf16_array = arrays_.may_have_bf16_copies ? bf16_array : nullptr};
  known = {list_.make(placed.at(nullptr), storage), this};
  return known;
}

int Tape::number_of(const std::string& name) {
  if (is_another_model_) return 0;
  return parameter_numbers_.emplace(name, parameter_numbers_.size()).first->second;
}

Variable Tape::parameters(std::vector<ParameterLayout::Parameter> parts) {
  for (ParameterLayout::Parameter& part : parts) part.number = number_of(part.name);
  if (is_another_model_)
    return place(parts, arrays_.constant_layout, arrays_.constants, &arrays_.bf16_constants);
  if (is_frozen(parts.front().name))
    return place(parts, arrays_.frozen_layout, arrays_.frozen, &arrays_.bf16_frozen);

  const Variable weight = place(parts, arrays_.layout, arrays_.weights, &arrays_.bf16_weights);
  if (!training || needs_gradient(weight)) return weight;
  Storage& storage = Storage::of(weight);
  gradients_[weight.data] = {list_.make(weight, {.array = &arrays_.gradients,
                                                 .offset = storage.offset,
                                                 .end = storage.end,
                                                 .gradient_of = &storage})};
  need_gradients_.insert(weight.data);
  return weight;
}

Tensor Tape::buffer(const ParameterLayout::Parameter& wanted) {
  return is_another_model_ ? parameter(wanted)
                           : place({wanted}, arrays_.buffer_layout, arrays_.buffers, nullptr);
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

Variable Tape::packed_integers(PackedRows rows) {
  const Tensor shape(nullptr, {micro_batch_size * rows.most, 1}, Tensor::i32);
  return {list_.make(shape, {.per_sample = true, .packed = rows}), this};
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
  backwards_[list_.ops.size()] = [this, y, backward = std::move(backward)] {
    if (const auto dy = gradients_.find(y.data); dy != gradients_.end()) backward(dy->second[0]);
  };
  run(forward);
  return y;
}

void Tape::offer_chain(FindChain kind) {
  if (std::ranges::count(kinds_of_chains_, kind) == 0) kinds_of_chains_.push_back(kind);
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
  place.data = gradients_.at(weight.data)[0].data;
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
  std::vector<Tensor>& terms = gradients_[x.data];
  if (terms.size() < std::max<size_t>(most_terms_[x.data], 1)) return terms.push_back(dx);
  const Add add{.a = terms.back(), .b = dx, .y = new_gradient_of(x)};
  run(add);
  terms.back() = add.y;
}

OpList Tape::finish() {
  Storage::of(loss_).offset = arrays_.layout.size();
  Storage::of(loss_).end = arrays_.layout.size() + arrays_.loss_floats;
  if (backend_ != nullptr && backend_->has_chains()) ChainFinder::fuse_chains(*this);
  for (auto layer = backwards_.rbegin(); layer != backwards_.rend(); ++layer) {
    layer->second();
    for (const auto& [x, dx] : to_add_) add_gradient(x, dx);
    to_add_.clear();
  }
  return std::move(list_);
}

}  // namespace ddp
