#include "engine/ops/fusion.h"

#include <algorithm>

#include "engine/ops/dataflow.h"

namespace ddp {
namespace {

using ReluForward = Activation<Relu>;
using ReluBackward = ActivationBackward<Relu>;

bool is_same(const Tensor& a, const Tensor& b) { return a.data == b.data; }

// If a Producer writes the `input` for this consumer alone, offers `join` the two. Where that
// returns an operation, it takes the place of both. Returns whether one did.
template <class Producer, class Consumer, class Join>
bool fuse_pair(Dataflow& flow, const Consumer& consumer, size_t index, const Tensor& input,
               const Join& join) {
  const std::optional<size_t> source = flow.private_producer(input, index);
  const std::optional<Producer> producer = flow.get_if<Producer>(source);
  const std::optional<Op> fused = producer ? join(*producer, consumer) : std::nullopt;
  return fused && flow.fuse(*source, index, *fused);
}

template <class Producer, class Consumer, class Join>
void fuse_pairs(Dataflow& flow, Tensor Consumer::*input, const Join& join) {
  flow.for_each<Consumer>([&](const Consumer& consumer, size_t index) {
    fuse_pair<Producer>(flow, consumer, index, consumer.*input, join);
  });
}

// The same for either term of a sum, which `join` finds as the sum's `a`. The later one is tried
// first, since then neither operation has far to move.
template <class Producer, class Join>
void fuse_sums(Dataflow& flow, const Join& join) {
  flow.for_each<Add>([&](Add add, size_t index) {
    if (flow.producer(add.a, index) < flow.producer(add.b, index)) std::swap(add.a, add.b);
    if (fuse_pair<Producer>(flow, add, index, add.a, join)) return;
    std::swap(add.a, add.b);
    fuse_pair<Producer>(flow, add, index, add.a, join);
  });
}

// An operation that can write either type writes the one that its only reader wants, or else both
// if it can.
void fuse_casts(Dataflow& flow) {
  flow.for_each<Cast>([&](const Cast& cast, size_t index) {
    const std::optional<size_t> source = flow.producer(cast.x, index);
    if (!source) return;
    Op producer = flow[*source];
    Signature signature = producer.signature();
    if (signature.types == Signature::kFp32) return;
    if (flow.private_producer(cast.x, index)) {
      flow.erase(index);
      return flow.substitute(cast.x, cast.y);
    }
    for (const Signature::Argument& result : signature) {
      if (!is_same(*result.tensor, cast.x) || result.copy == nullptr || *result.copy) continue;
      *result.copy = cast.y;
      flow.erase(index);
      return flow.replace(*source, producer);
    }
  });
}

void fuse_flatten(Dataflow& flow) {
  fuse_pairs<Gather>(flow, &Flatten::images, [](Gather gather, const Flatten& flatten) {
    gather.x = flatten.rows;
    return std::optional<Op>(gather);
  });
}

// The pool gives a tap of -1 where the ReLU lets nothing pass, and no gradient reaches such a tap.
// So the ReLU's backward goes too, and with it the other reader of the ReLU's output.
void fuse_relu_before_pool(Dataflow& flow) {
  fuse_pairs<MaxPoolBackward>(
      flow, &ReluBackward::dy,
      [&](MaxPoolBackward unpool, const ReluBackward& relu) -> std::optional<Op> {
        const auto pool = flow.get_if<MaxPool>(flow.producer(unpool.taps, SIZE_MAX));
        const bool serves_only_pool =
            flow.readers(relu.saved).size() == 2 && !Storage::of(relu.saved).is_output;
        if (!is_same(pool->x, relu.saved) || !serves_only_pool) return std::nullopt;
        unpool.dx = relu.dx;
        return unpool;
      });
  fuse_pairs<ReluForward>(flow, &MaxPool::x, [](const ReluForward& relu, MaxPool pool) {
    pool.x = relu.x;
    pool.relu = true;
    return std::optional<Op>(pool);
  });
}

void fuse_into_batch_norm(Dataflow& flow) {
  fuse_sums<BatchNorm>(flow, [](BatchNorm norm, const Add& add) -> std::optional<Op> {
    if (norm.shortcut) return std::nullopt;
    norm.shortcut = add.b;
    norm.y = add.y;
    return norm;
  });
  fuse_pairs<BatchNorm>(flow, &ReluForward::x, [](BatchNorm norm, const ReluForward& relu) {
    norm.relu = true;
    norm.y = relu.y;
    return std::optional<Op>(norm);
  });
}

// A fused ReLU overwrites its dy. A sum's backward gives one dy to both terms, so it may be shared.
bool may_overwrite_dy(const Dataflow& flow, const ReluBackward& relu, size_t index) {
  return *flow.readers(relu.dy).rbegin() == index && relu.dy.type == relu.dx.type;
}

void fuse_relu_backward(Dataflow& flow) {
  flow.for_each<ReluBackward>([&](const ReluBackward& relu, size_t index) {
    const std::multiset<size_t>& readers = flow.readers(relu.dx);
    if (readers.empty() || !may_overwrite_dy(flow, relu, index)) return;
    const size_t first_reader = *readers.begin();

    if (auto layer = flow.get_if<LinearBackward>(first_reader); layer && readers.size() == 1) {
      if (layer->relu_y) return;
      layer->relu_y = relu.saved;
      layer->dy = relu.dy;
      flow.fuse(index, first_reader, *layer);
    }
    if (auto norm = flow.get_if<BatchNormBackward>(first_reader)) {
      if (norm->relu || norm->relu_y) return;
      const auto forward = flow.get_if<BatchNorm>(flow.producer(relu.saved, index));
      norm->relu = forward && !forward->shortcut && is_same(forward->statistics, norm->statistics);
      if (!norm->relu) norm->relu_y = relu.saved;
      if (flow.fuse(index, first_reader, *norm)) flow.substitute(relu.dx, relu.dy);
    }
  });
}

// This overwrites the GELU's input, so only the GELU's forward and backward may read that.
void fuse_gelu_backward(Dataflow& flow) {
  using GeluBackward = ActivationBackward<Gelu>;
  fuse_pairs<LinearBackward>(
      flow, &GeluBackward::dy,
      [&](LinearBackward layer, const GeluBackward& gelu) -> std::optional<Op> {
        const auto forward = flow.get_if<Activation<Gelu>>(flow.producer(layer.x, SIZE_MAX));
        const bool feeds_layer = forward && is_same(forward->x, gelu.saved);
        const bool has_other_use =
            flow.readers(gelu.saved).size() != 2 || Storage::of(gelu.saved).array != nullptr;
        const bool types_agree = gelu.saved.type == layer.x.type && gelu.dx.type == layer.dx.type;
        if (!feeds_layer || has_other_use || !types_agree) return std::nullopt;
        layer.has_gelu = true;
        layer.gelu = gelu.function;
        layer.x = gelu.saved;
        layer.dx = gelu.dx;
        return layer;
      });
}

// The product goes straight to the layer's new output where it can, and the epilogue works in
// place.
Linear with_output(Linear layer, const Tensor& output) {
  if (!layer.epilogue.result && output.type == layer.y.type) {
    layer.y = output;
  } else {
    layer.epilogue.result = output;
  }
  return layer;
}

// Each stage of an epilogue can follow only the stages before it, so they are fused in its order.
void fuse_epilogues(Dataflow& flow) {
  fuse_pairs<Linear>(flow, &ReluForward::x, [](Linear layer, const ReluForward& relu) {
    layer.epilogue.activation = Epilogue::relu;
    return std::optional<Op>(with_output(layer, relu.y));
  });
  flow.for_each<Activation<Gelu>>([&](const Activation<Gelu>& gelu, size_t index) {
    const std::optional<size_t> source = flow.producer(gelu.x, index);
    std::optional<Linear> layer = flow.get_if<Linear>(source);
    if (!layer || !layer->epilogue.is_empty()) return;
    layer->epilogue.activation = Epilogue::gelu;
    layer->epilogue.gelu_form = gelu.function;
    if (flow.private_producer(gelu.x, index)) {
      layer = with_output(*layer, gelu.y);
    } else {
      layer->epilogue.result = gelu.y;  // backward needs the GELU's input, which stays in y
    }
    flow.fuse(*source, index, *layer);
  });

  // The next two must follow the layer's output, and not a GELU's input that it keeps.
  const auto takes_output = [](const Linear& layer, const Tensor& input) {
    return is_same(layer.output(), input) && !layer.epilogue.residual;
  };
  fuse_pairs<Linear>(flow, &Dropout::x,
                     [&](Linear layer, const Dropout& drop) -> std::optional<Op> {
                       if (!takes_output(layer, drop.x) || layer.epilogue.drops())
                         return std::nullopt;
                       layer.epilogue.dropout = drop.mask;
                       return with_output(layer, drop.y);
                     });
  fuse_sums<Linear>(flow, [&](Linear layer, const Add& add) -> std::optional<Op> {
    if (!takes_output(layer, add.a)) return std::nullopt;
    layer.epilogue.residual = add.b;
    return with_output(layer, add.y);
  });
}

void fuse_into_layer_norm_backward(Dataflow& flow) {
  fuse_sums<LayerNormBackward>(flow,
                               [](LayerNormBackward norm, const Add& add) -> std::optional<Op> {
                                 if (norm.shortcut) return std::nullopt;
                                 norm.shortcut = add.b;
                                 norm.dx = add.y;
                                 return norm;
                               });
}

// Whether the operation at that index could add this gradient to its parameter, in place of writing
// it: it alone writes the gradient, and it is the last to read the parameter itself.
bool can_apply(Dataflow& flow, size_t index, const Tensor& gradient) {
  const Storage* parameter = Storage::of(gradient).gradient_of;
  Signature signature = flow[index].signature();
  const auto own = std::ranges::find(signature, parameter, [](const Signature::Argument& argument) {
    return &Storage::of(*argument.tensor);
  });
  return signature.fused_sgd != nullptr && Storage::of(gradient).end != 0 &&
         !flow.producer(gradient, index) && own != signature.end() &&
         *flow.readers(*own->tensor).rbegin() == index;
}

}  // namespace

void fuse_layers(OpList& list) {
  Dataflow flow(list);
  fuse_flatten(flow);
  fuse_casts(flow);
  fuse_relu_before_pool(flow);
  fuse_into_batch_norm(flow);
  fuse_gelu_backward(flow);
  fuse_epilogues(flow);
  fuse_relu_backward(flow);
  fuse_into_layer_norm_backward(flow);
}

void fuse_sgd(OpList& step) {
  Dataflow flow(step);
  std::vector<size_t> updates;
  std::set<size_t> layers;
  for (size_t i = 0; i < step.ops.size(); ++i) {
    const Op& op = flow[i];
    const auto* update = op.get_if<Update>();
    if (update != nullptr && (!update->rule.is_plain_sgd() || update->bf16_weights)) return;
    if (update != nullptr) updates.push_back(i);
    // Before the update, gradients would be all-reduced or accumulated.
    const bool is_boundary = op.is_any_of<Collective, EndOfMicroBatch>();
    if (updates.empty() && is_boundary) return;
    for (const Signature::Argument& argument : flow[i].signature()) {
      if (argument.gradient == nullptr) continue;
      if (!can_apply(flow, i, *argument.tensor)) return;
      layers.insert(i);
    }
  }
  if (updates.size() != 1) return;

  if (const Update update = *flow.get_if<Update>(updates[0]); update.average) {
    flow.replace(updates[0], MoveAverage{update.average_rate, update.weights, update.average});
  } else {
    flow.erase(updates[0]);
  }
  for (const size_t index : layers) {
    Op op = flow[index];
    Signature signature = op.signature();
    *signature.fused_sgd = true;
    for (const Signature::Argument& argument : signature) {
      if (argument.gradient == nullptr) continue;
      argument.gradient->data = Storage::of(*argument.tensor).gradient_of;
      argument.gradient->accumulate = true;
    }
    flow.replace(index, op);
  }
}

}  // namespace ddp
