// The layers, each with its forward and its backward. Those that take a name make their parameters
// under it, and start them as PyTorch does.
#pragma once

#include "engine/core/error.h"
#include "engine/nn/chains.h"

namespace ddp {

// x (..., in) -> (..., out). The bias is optional.
inline Variable linear(Variable x, Tensor weight, Tensor bias) {
  Tape* tape = x.tape;
  const Variable y = tape->like_with_cols(x, static_cast<int>(weight.rows()));
  return tape->record(Linear{.x = x, .weight = weight, .bias = bias, .y = y}, y, [=](Tensor dy) {
    const Tensor own_bias = tape->has_chained_bias(y) ? Tensor() : bias;
    const auto [dweight, dbias] = tape->weight_gradients(weight, own_bias);
    tape->run(LinearBackward{.x = x,
                             .weight = weight,
                             .bias = own_bias,
                             .dy = dy,
                             .dweight = dweight,
                             .dbias = dbias,
                             .dx = tape->gradient_if_needed(x)});
  });
}

inline Variable linear(const std::string& name, Variable x, int out) {
  const Init init = Init::for_fan_in(x.cols());
  const Tensor weight = x.tape->parameter({name + ".weight", {out, x.cols()}, init});
  return linear(x, weight, x.tape->parameter({name + ".bias", {out}, init}));
}

// The images that a window makes of x.
inline Variable slide(Window window, Variable x, int channels) {
  const int height = window.outputs(x.height());
  const int width = window.outputs(x.width());
  if (height > 0 && width > 0) return x.tape->like(x, {x.count(), height, width, channels});
  throw bad_input("the images are too small for this model's pooling.").with(advice::kLargerImages);
}

// With a bias it starts as Conv2d does, and without one by kaiming_normal_ for its fan-out.
inline Variable conv2d(const std::string& name, Variable x, int out, Window window,
                       bool has_bias = true) {
  Tape* tape = x.tape;
  const int taps = window.size * window.size;
  const Init init = has_bias ? Init::for_fan_in(x.cols() * taps)
                             : Init{Init::normal, std::sqrt(2.0F / (out * taps))};
  const Tensor weight =
      tape->parameter({name + ".weight", {out, x.cols(), window.size, window.size}, init});
  const Tensor bias = has_bias ? tape->parameter({name + ".bias", {out}, init}) : Variable();
  const Variable y = slide(window, x, out);
  const Conv forward{.window = window, .x = x, .weight = weight, .bias = bias, .y = y};
  return tape->record(forward, y, [=](Tensor dy) {
    const auto [dweight, dbias] = tape->weight_gradients(weight, bias);
    tape->run(ConvBackward{.window = window,
                           .x = x,
                           .weight = weight,
                           .dy = dy,
                           .dweight = dweight,
                           .dbias = dbias,
                           .dx = tape->gradient_if_needed(x)});
  });
}

// A frozen one keeps its running statistics, and normalises by them.
inline Variable batch_norm(const std::string& name, Variable x, float first_weight = 1) {
  Tape* tape = x.tape;
  const int channels = x.cols();
  BatchNorm forward{};
  forward.x = x;
  forward.weight = tape->parameter({name + ".weight", {channels}, {Init::constant, first_weight}});
  forward.bias = tape->parameter({name + ".bias", {channels}});
  forward.statistics = tape->like(forward.weight, {BatchNorm::kStatistics, channels});
  forward.running_mean = tape->buffer({name + ".running_mean", {channels}});
  forward.running_var = tape->buffer({name + ".running_var", {channels}, {Init::constant, 1}});
  forward.batches_tracked = tape->buffer({name + ".num_batches_tracked", {}, {Init::count}});
  forward.training = tape->training && !tape->is_frozen(name + ".running_mean");
  forward.y = tape->like(x);
  return tape->record(forward, {forward.y, tape}, [=](Tensor dy) {
    BatchNormBackward backward{};
    static_cast<NormalisedChannels&>(backward) = forward;
    backward.training = forward.training;
    backward.dy = dy;
    backward.dweight = tape->weight_gradient(forward.weight);
    backward.dbias = tape->weight_gradient(forward.bias);
    backward.dx = tape->gradient(x);
    tape->run(backward);
  });
}

inline Variable layer_norm(const std::string& name, Variable x, float eps = 1e-5F) {
  Tape* tape = x.tape;
  tape->offer_chain(find_chain<Residual>);
  const LayerNorm forward{
      .x = x,
      .weight = tape->parameter({name + ".weight", {x.cols()}, {Init::constant, 1}}),
      .bias = tape->parameter({name + ".bias", {x.cols()}}),
      .eps = eps,
      .moments = tape->like(x, {x.count(), x.height(), x.width(), 2}),
      .y = tape->like(x)};
  return tape->record(forward, {forward.y, tape}, [=](Tensor dy) {
    tape->run(LayerNormBackward{.x = x,
                                .weight = forward.weight,
                                .moments = forward.moments,
                                .dy = dy,
                                .dweight = tape->weight_gradient(forward.weight),
                                .dbias = tape->weight_gradient(forward.bias),
                                .dx = tape->gradient(x)});
  });
}

// A function of each element, as ops/elementwise.h describes it, with its parameters.
template <class Function, class... Parameters>
Variable activate(Variable x, Function function, Parameters... parameters) {
  static_assert(sizeof...(parameters) == kParametersOf<Function>);
  Tape* tape = x.tape;
  // A ReLU is better left to the layers beside it.
  if constexpr (!std::is_same_v<Function, Relu>) tape->offer_chain(find_chain<Pointwise<Function>>);
  const Variable y = tape->like(x);
  return tape->record(Activation<Function>{x, y, function, {parameters...}}, y, [=](Tensor dy) {
    tape->run(ActivationBackward<Function>{.saved = kTakesY<Function> ? y : x,
                                           .dy = dy,
                                           .dx = tape->gradient(x),
                                           .function = function,
                                           .parameters = {parameters...},
                                           .gradients = {tape->weight_gradient(parameters)...}});
  });
}

inline Variable relu(Variable x) { return activate(x, Relu()); }
inline Variable tanh(Variable x) { return activate(x, Tanh()); }
inline Variable gelu(Variable x, Gelu form = {}) {
  x.tape->offer_chain(find_chain<Pointwise<FastGelu>>);  // first, so that it wins where both fit
  return activate(x, form);
}

inline Variable operator+(Variable a, Variable b) {
  if (!have_one_shape(a, b)) {
    throw failure("the model adds tensors of unlike shapes or ranks: {} and {}", a.shape, b.shape);
  }
  const Variable y = a.tape->like(a);
  return a.tape->record(Add{a, b, y}, y, [=](Tensor dy) {
    for (const Variable& term : {a, b}) a.tape->add_gradient(term, dy);
  });
}

// The mask takes so many of a sample's units.
inline Variable masked(Variable x, DropoutMask mask, int64_t units) {
  Tape* tape = x.tape;
  if (!tape->training || mask.probability == 0) return x;
  if (x.rank == 3) tape->offer_chain(find_chain<Residual>);
  mask.seed = tape->seed;
  mask.first_unit = tape->dropout_units;
  tape->dropout_units += units;
  const Variable y = tape->like(x);
  return tape->record(Dropout{mask, x, y}, y, [=](Tensor dy) {
    tape->run(Dropout{mask, dy, tape->gradient(x)});
  });
}

inline Variable dropout(Variable x, double probability) {
  return masked(x, {.probability = static_cast<float>(probability)}, int64_t{x.area()} * x.cols());
}

// Stochastic depth: leaves a residual branch out for some of the samples.
inline Variable drop_path(Variable x, double probability) {
  return masked(x, {.probability = static_cast<float>(probability), .whole_samples = true}, 1);
}

inline Variable max_pool2d(Variable x, Window window) {
  const Variable y = slide(window, x, x.cols());
  const Tensor taps = x.tape->like(y);
  return x.tape->record(MaxPool{.window = window, .x = x, .y = y, .taps = taps}, y, [=](Tensor dy) {
    x.tape->run(
        MaxPoolBackward{.window = window, .taps = taps, .dy = dy, .dx = x.tape->gradient(x)});
  });
}

// images -> (count, channels)
inline Variable global_average_pool(Variable x) {
  const Variable y = x.tape->like(x, {x.count(), x.cols()});
  return x.tape->record(Average{x, y}, y, [=](Tensor dy) {
    x.tape->run(AverageBackward{dy, x.tape->gradient(x)});
  });
}

// images -> (count, channels x height x width)
inline Variable flatten(Variable x) {
  const Variable y = x.tape->like(x, {x.count(), x.area() * x.cols()});
  return x.tape->record(Flatten{x, y}, y, [=](Tensor dy) {
    x.tape->run(FlattenBackward{{.images = x.tape->gradient(x), .rows = dy}});
  });
}

// Adds a term to the loss. Its gradient comes with it, and backward starts from there. With an
// index below kMostLossTerms, the term is also logged by itself.
inline void add_loss(Tape& tape, Loss loss, std::optional<int> logged_as = {}) {
  const int labels = loss.labels.area() * loss.labels.cols();  // of a sample
  const bool fits = loss.labels.type == Tensor::f32 ? have_one_shape(loss.labels, loss.logits)
                                                    : labels == 1 || labels == loss.logits.area();
  if (!fits)
    throw failure("labels of {} do not fit logits of {}", loss.labels.shape, loss.logits.shape);
  loss.score = tape.new_score();
  if (!tape.training) return tape.run(loss);
  if (logged_as >= kMostLossTerms) throw failure("at most {} terms are logged", kMostLossTerms);
  loss.total = tape.loss(logged_as ? *logged_as + 1 : 0);
  loss.dlogits = tape.new_gradient_of(loss.logits);
  tape.run(loss);
  tape.add_gradient(loss.logits, loss.dlogits);
}

// For each sample, the mean over its rows of logits, times `weight`.
inline void add_loss(Variable logits, Tensor labels, Criterion criterion = {}, float weight = 1,
                     Tensor sample_weights = {}) {
  add_loss(*logits.tape, {.criterion = criterion,
                          .weight = weight / static_cast<float>(logits.area()),
                          .logits = logits,
                          .labels = labels,
                          .sample_weights = sample_weights});
}

}  // namespace ddp
