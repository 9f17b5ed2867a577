#include "engine/nn/chains.h"

namespace ddp {
namespace {

bool suits_a_chain(const Tensor& x) {
  return x.type == Tensor::f32 && x.takes_padding() && Storage::of(x).per_sample &&
         x.cols() % kChainColumnMultiple == 0;
}

}  // namespace

// From each layer in turn, every kind is tried on every input. A stage may take an operation that
// cannot move, so each is tried again with fewer operations, and without the bias.
void ChainFinder::fuse_chains(Tape& tape) {
  Dataflow flow(tape.list_);
  for (size_t start = 0; start < tape.list_.ops.size(); ++start) {
    if (!tape.backwards_.contains(start)) continue;
    Proposal best;
    for (const Signature::Argument& argument : flow[start].signature()) {
      if (argument.access != Signature::kRead || !suits_a_chain(*argument.tensor)) continue;
      for (const Tape::FindChain find : tape.kinds_of_chains_) {
        for (size_t most = SIZE_MAX; most > 0;) {
          size_t taken = 1;
          for (const bool takes_bias : {true, false}) {
            ChainFinder finder(tape, flow, *argument.tensor, {start, most, takes_bias}, best);
            find(finder);
            taken = std::max(taken, finder.members_.size());
          }
          most = std::min(most, taken) - 1;
        }
      }
    }
    if (best.apply) best.apply();
  }
}

bool ChainFinder::is_member(size_t index) const { return std::ranges::count(members_, index) > 0; }

bool ChainFinder::may_take(size_t index) const {
  return members_.size() < attempt_.most &&
         (members_.empty() ? index == attempt_.start : !is_member(index)) &&
         tape_.backwards_.contains(index);
}

Tensor ChainFinder::take_bias() {
  const std::optional<size_t> source = flow.private_producer(input_, attempt_.start);
  const std::optional<Linear> layer = flow.get_if<Linear>(source);
  if (!attempt_.takes_bias || !layer || !layer->bias) return {};
  biased_layer_ = source;
  return layer->bias;
}

void ChainFinder::advance_to(const Tensor& result) {
  value = result;
  results_.push_back(result);
}

void ChainFinder::offer_output(Tensor* y, size_t gradient_terms, Tensor* saved) {
  outputs_.push_back({value, y, gradient_terms, saved, members_.size()});
}

bool ChainFinder::is_read_outside(const Tensor& tensor) const {
  return Storage::of(tensor).is_output ||
         !std::ranges::all_of(flow.readers(tensor), [&](size_t index) { return is_member(index); });
}

// Returns whether the chain writes each result that is needed outside it.
bool ChainFinder::place_outputs() {
  // Sums alone are better left: their backward costs nothing.
  if (std::ranges::all_of(members_, [&](size_t index) { return flow[index].is_any_of<Add>(); }))
    return false;
  const bool has_backward =
      std::ranges::any_of(results_, [&](const Tensor& y) { return tape_.needs_gradient(y); });
  std::set<void*> in_memory;
  for (const OfferedOutput& output : outputs_) {
    const bool saves =
        output.saved != nullptr && has_backward && output.members_before < members_.size();
    if (saves) *output.saved = output.value;
    const bool is_input = output.value.data == input_.data;
    // The sum of the product and its bias has no tensor to be saved in.
    if (saves && is_input && biased_layer_) return false;
    if (!is_input && (saves || is_read_outside(output.value)) &&
        in_memory.insert(output.value.data).second)
      *output.y = output.value;
  }
  return std::ranges::all_of(results_, [&](const Tensor& result) {
    return in_memory.contains(result.data) || !is_read_outside(result);
  });
}

// The index of a member that comes after all that the chain reads, and before all its readers.
std::optional<size_t> ChainFinder::position_for(Op chain) const {
  size_t earliest = 0;
  size_t end = SIZE_MAX;
  std::set<void*> parameters;
  for (const Signature::Argument& argument : chain.signature()) {
    const Tensor& tensor = *argument.tensor;
    const std::multiset<size_t>& writers = flow.writers(tensor);
    // Two stages would write the gradient of a shared parameter at once.
    if (writers.size() > 1 || (tensor.rank == 1 && !parameters.insert(tensor.data).second))
      return std::nullopt;
    if (argument.access == Signature::kRead) {
      if (writers.empty()) continue;
      if (is_member(*writers.begin())) return std::nullopt;
      earliest = std::max(earliest, *writers.begin() + 1);
    }
    for (const size_t reader : flow.readers(tensor)) {
      if (argument.access != Signature::kRead && !is_member(reader)) end = std::min(end, reader);
    }
  }
  const std::set<size_t> indices(members_.begin(), members_.end());
  const auto position = indices.lower_bound(earliest);
  return position != indices.end() && *position < end ? std::optional(*position) : std::nullopt;
}

// Of two that do as much, the one with fewer parameters needs fewer registers.
void ChainFinder::propose(const Op& chain, size_t parameters, std::function<void()> backward) {
  const size_t stages = members_.size() + (biased_layer_ ? 1 : 0);
  if (stages < best_.stages || (stages == best_.stages && parameters >= best_.parameters)) return;
  const std::optional<size_t> position = position_for(chain);
  if (!position) return;

  std::map<void*, size_t> most_terms;
  for (const OfferedOutput& output : outputs_) {
    if (*output.y) most_terms[output.y->data] = output.gradient_terms;
  }
  best_ = {stages, parameters,
           [&tape = tape_, &flow = flow, members = members_, biased_layer = biased_layer_, position,
            chain, most_terms, backward = std::move(backward)] {
             for (const size_t index : members) {
               if (index != *position) flow.erase(index);
               tape.backwards_.erase(index);
             }
             flow.replace(*position, chain);
             tape.backwards_[*position] = backward;
             for (const auto& [y, terms] : most_terms) tape.most_terms_[y] = terms;
             if (std::optional<Linear> layer = flow.get_if<Linear>(biased_layer)) {
               layer->bias = {};
               flow.replace(*biased_layer, *layer);
               tape.chained_biases_.insert(layer->y.data);
             }
           }};
}

std::vector<Tensor> ChainFinder::gradient_terms(Tape& tape, const Tensor& y) {
  const auto terms = tape.gradients_.find(y.data);
  return terms != tape.gradients_.end() ? terms->second : std::vector<Tensor>();
}

// Absent if none of them needs it.
Tensor ChainFinder::shared_gradient(Tape& tape, std::span<const Tensor> addends) {
  Tensor gradient;
  for (const Tensor& addend : addends) {
    if (!tape.needs_gradient(addend)) continue;
    if (!gradient) gradient = tape.new_gradient_of(addend);
    tape.to_add_.emplace_back(addend, gradient);
  }
  return gradient;
}

void fit(ChainFinder& finder, Apply<FastGelu>& stage) {
  const auto op = finder.take<Activation<Gelu>>(
      [](const Activation<Gelu>& gelu) { return !gelu.function.by_tanh; });
  if (!op) return;
  stage.is_on = true;
  finder.advance_to(op->y);
}

void fit(ChainFinder& finder, Bias& stage) { stage.bias.value = finder.take_bias(); }

void fit(ChainFinder& finder, Drop& stage) {
  const auto op = finder.take<Dropout>();
  if (!op) return;
  stage.mask = op->mask;
  finder.advance_to(op->y);
}

void fit(ChainFinder& finder, Normalise& stage) {
  const auto op = finder.take<LayerNorm>();
  if (!op) return;
  stage.eps = op->eps;
  stage.moments = op->moments;
  stage.weight_and_bias[0].value = op->weight;
  stage.weight_and_bias[1].value = op->bias;
  finder.advance_to(op->y);
}

template void find_chain<Residual>(ChainFinder&);
template void find_chain<Pointwise<FastGelu>>(ChainFinder&);
template void find_chain<Pointwise<Gelu>>(ChainFinder&);
template void find_chain<Pointwise<Tanh>>(ChainFinder&);

}  // namespace ddp
