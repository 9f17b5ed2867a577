#include "engine/ops/dataflow.h"

#include <algorithm>

namespace ddp {

Dataflow::Dataflow(OpList& list) : ops_(list.ops), is_gone_(list.ops.size()) {
  for (size_t i = 0; i < ops_.size(); ++i) enter(i);
}

Dataflow::~Dataflow() {
  auto end = ops_.begin();
  for (size_t i = 0; i < ops_.size(); ++i) {
    if (!is_gone_[i]) *end++ = ops_[i];
  }
  ops_.erase(end, ops_.end());
}

std::optional<size_t> Dataflow::producer(const Tensor& tensor, size_t reader) const {
  const std::multiset<size_t>& writers = users_.at(tensor.data).writers;
  const auto later = writers.lower_bound(reader);
  return later != writers.begin() ? std::optional(*std::prev(later)) : std::nullopt;
}

bool Dataflow::can_move(size_t index, size_t to) {
  const auto any_between = [&](const std::multiset<size_t>& users) {
    const auto next = users.upper_bound(std::min(index, to));
    return next != users.end() && *next < std::max(index, to);
  };
  if (any_between(barriers_) || barriers_.contains(index)) return false;
  Signature signature = ops_[index].signature();
  return std::ranges::none_of(signature, [&](const Signature::Argument& argument) {
    const Users& users = users_.at(argument.tensor->data);
    return any_between(users.writers) ||
           (argument.access != Signature::kRead && any_between(users.readers));
  });
}

bool Dataflow::fuse(size_t first, size_t second, const Op& fused) {
  const bool moves_up = can_move(second, first);
  if (!moves_up && !can_move(first, second)) return false;
  erase(moves_up ? second : first);
  replace(moves_up ? first : second, fused);
  return true;
}

void Dataflow::substitute(const Tensor& tensor, const Tensor& replacement) {
  Users users = users_.at(tensor.data);
  users.readers.merge(users.writers);
  for (const size_t index : users.readers) {
    Op op = ops_[index];
    for (const Signature::Argument& argument : op.signature()) {
      if (argument.tensor->data != tensor.data) continue;
      argument.tensor->data = replacement.data;
      argument.tensor->type = replacement.type;
    }
    replace(index, op);
  }
}

void Dataflow::replace(size_t index, const Op& op) {
  leave(index);
  ops_[index] = op;
  enter(index);
}

void Dataflow::erase(size_t index) {
  leave(index);
  is_gone_[index] = true;
}

void Dataflow::enter(size_t index) {
  if (ops_[index].is_any_of<Collective, EndOfMicroBatch, SumSquares, Update, Advance>())
    barriers_.insert(index);
  for (const Signature::Argument& argument : ops_[index].signature()) {
    Users& users = users_[argument.tensor->data];
    if (argument.access != Signature::kWrite) users.readers.insert(index);
    if (argument.access != Signature::kRead) users.writers.insert(index);
  }
}

void Dataflow::leave(size_t index) {
  barriers_.erase(index);
  for (const Signature::Argument& argument : ops_[index].signature()) {
    Users& users = users_.at(argument.tensor->data);
    users.readers.erase(index);
    users.writers.erase(index);
  }
}

}  // namespace ddp
