// The layers, each with its forward and its backward. Those that take a name make their parameters
// under it, and start them as PyTorch does.
//
// Under mixed precision they follow torch.autocast: products take and give bf16, layer norm and the
// loss give fp32, and the others keep their input's type.
#pragma once

#include "engine/core/error.h"
#include "engine/nn/tape.h"

namespace ddp {

inline Variable cast(Variable x, Tensor::Type type) {
  if (x.type == type) return x;
  const Variable y = x.tape->like(x.with_type(type));
  return x.tape->record(Cast{x, y}, y, [=](Tensor dy) { x.tape->add_gradient(x, dy); });
}

// x (..., in) -> (..., out). The weight's gradient goes straight to fp32, and not through its cast.
inline Variable linear(Variable x, Tensor weight, Tensor bias) {
  Tape* tape = x.tape;
  x = cast(x, tape->product_type);
  const Tensor factor = cast({weight, tape}, tape->product_type);
  const Variable y = tape->like(x.with_cols(static_cast<int>(weight.rows())));
  tape->multiply_adds += static_cast<double>(y.rows()) * y.cols() * x.cols();
  return tape->record(Linear{x, factor, bias, y}, y, [=](Tensor dy) {
    const auto [dweight, dbias] = tape->weight_gradients(weight, bias);
    tape->run(LinearBackward{x, factor, bias, dy, dweight, dbias, tape->gradient_if_needed(x)});
  });
}

inline Variable linear(const std::string& name, Variable x, int out) {
  const Init init = Init::for_fan_in(x.cols());
  const Tensor weight = x.tape->parameter({name + ".weight", {out, x.cols()}, init});
  return linear(x, weight, x.tape->parameter({name + ".bias", {out}, init}));
}

// The images that a window makes of x.
inline Variable slide(Window window, Variable x, int channels) {
  const int height = window.places(x.height());
  const int width = window.places(x.width());
  if (height > 0 && width > 0) return x.tape->like(x, {x.count(), height, width, channels});
  throw bad_input(
      "the images are too small for this model's pooling. Give a larger --image-size, or another "
      "--model.");
}

// With a bias it starts as Conv2d does, and without one as in torchvision's ResNet.
inline Variable conv2d(const std::string& name, Variable x, int out, Window window,
                       bool has_bias = true) {
  Tape* tape = x.tape;
  const int taps = window.size * window.size;
  const Init init = has_bias ? Init::for_fan_in(x.cols() * taps)
                             : Init{Init::normal, std::sqrt(2.0F / (out * taps))};
  // Tensor cores take bf16 eight channels at a time. A first layer has too few.
  x = cast(x, x.cols() % 8 == 0 && out % 8 == 0 ? tape->product_type : Tensor::f32);
  const Tensor weight = cast(
      tape->parameter({name + ".weight", {out, x.cols(), window.size, window.size}, init}), x.type);
  const Tensor bias = has_bias ? tape->parameter({name + ".bias", {out}, init}) : Variable();
  const Variable y = slide(window, x, out);
  tape->multiply_adds += static_cast<double>(y.rows()) * weight.size();
  tape->record(Conv{window, x, weight, bias, y}, y, [=](Tensor dy) {
    const auto [dweight, dbias] = tape->weight_gradients(weight, bias);
    tape->run(ConvBackward{window, x, weight, dy, dweight, dbias, tape->gradient_if_needed(x)});
  });
  return cast(y, tape->product_type);
}

// A frozen one keeps its running statistics, and normalises by them.
inline Variable batch_norm(const std::string& name, Variable x, float first_weight = 1) {
  Tape* tape = x.tape;
  const Init one{Init::constant, 1};
  const Tensor weight =
      tape->parameter({name + ".weight", {x.cols()}, {Init::constant, first_weight}});
  const Tensor bias = tape->parameter({name + ".bias", {x.cols()}});
  const NormalisedChannels channels{x, weight, bias,
                                    tape->like(weight, {BatchNorm::kStatistics, x.cols()})};
  const Variable y = tape->like(x);
  const BatchNorm forward{channels,
                          tape->buffer({name + ".running_mean", {x.cols()}}),
                          tape->buffer({name + ".running_var", {x.cols()}, one}),
                          tape->buffer({name + ".num_batches_tracked", {}, {Init::count}}),
                          tape->training && !tape->is_frozen(name + ".running_mean"),
                          y};
  return tape->record(forward, y, [=](Tensor dy) {
    BatchNormBackward backward{channels, dy, tape->weight_gradient(weight),
                               tape->weight_gradient(bias), tape->gradient(x)};
    backward.training = forward.training;
    tape->run(backward);
  });
}

inline Variable layer_norm(const std::string& name, Variable x, float eps = 1e-5F) {
  Tape* tape = x.tape;
  const Tensor weight = tape->parameter({name + ".weight", {x.cols()}, {Init::constant, 1}});
  const Tensor bias = tape->parameter({name + ".bias", {x.cols()}});
  const Tensor moments =
      tape->like(x.with_type(Tensor::f32), {x.count(), x.height(), x.width(), 2});
  const Variable y = tape->like(x.with_type(Tensor::f32));
  return tape->record(LayerNorm{x, weight, bias, eps, moments, y}, y, [=](Tensor dy) {
    tape->run(LayerNormBackward{x, weight, moments, dy, tape->weight_gradient(weight),
                                tape->weight_gradient(bias), tape->gradient(x)});
  });
}

// Its backward goes by y, so that x need not be kept.
inline Variable relu(Variable x) {
  const Variable y = x.tape->like(x);
  return x.tape->record(Activation<Relu>{x, y}, y, [=](Tensor dy) {
    x.tape->run(ActivationBackward<Relu>{y, dy, x.tape->gradient(x)});
  });
}

inline Variable gelu(Variable x, Gelu form = {}) {
  const Variable y = x.tape->like(x);
  return x.tape->record(Activation<Gelu>{x, y, form}, y, [=](Tensor dy) {
    x.tape->run(ActivationBackward<Gelu>{x, dy, x.tape->gradient(x), form});
  });
}

inline Variable operator+(Variable a, Variable b) {
  if (!have_one_shape(a, b)) {
    throw failure("the model adds tensors of unlike shapes or ranks: {} and {}", a.shape, b.shape);
  }
  const Variable y = a.tape->like(a.type == Tensor::f32 ? a : b);
  return a.tape->record(Add{a, b, y}, y, [=](Tensor dy) {
    for (const Variable& term : {a, b}) a.tape->add_gradient(term, dy);
  });
}

inline Variable dropout(Variable x, double probability, bool whole_samples = false) {
  Tape* tape = x.tape;
  if (!tape->training || probability == 0) return x;
  const Variable y = tape->like(x);
  const Dropout forward{
      {}, static_cast<float>(probability), tape->seed, tape->units, x, y, whole_samples};
  tape->units += whole_samples ? 1 : int64_t{x.area()} * x.cols();
  return tape->record(forward, y, [=](Tensor dy) {
    Dropout backward = forward;
    backward.x = dy;
    backward.y = tape->gradient(x);
    tape->run(backward);
  });
}

// Stochastic depth: leaves a residual branch out for some of the samples.
inline Variable drop_path(Variable x, double probability) {
  return dropout(x, probability, /*whole_samples=*/true);
}

inline Variable max_pool2d(Variable x, Window window) {
  const Variable y = slide(window, x, x.cols());
  const Tensor taps = x.tape->like(y);
  return x.tape->record(MaxPool{window, x, y, taps}, y, [=](Tensor dy) {
    x.tape->run(MaxPoolBackward{window, taps, dy, x.tape->gradient(x)});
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
    x.tape->run(Flatten{x.tape->gradient(x), dy, /*backward=*/true});
  });
}

// Adds a term to the loss. The gradient comes with it, and backward starts from there. One term may
// also be counted apart, for the log.
inline void add_loss(Tape& tape, Loss loss, bool is_apart = false) {
  loss.score = tape.scores++;
  if (!tape.training) return tape.run(loss);
  loss.total = tape.loss(is_apart ? 2 : 1);
  loss.dlogits = tape.like(loss.logits);
  tape.run(loss);
  tape.add_gradient(loss.logits, loss.dlogits);
}

// For each sample, the mean over its rows of logits, times `weight`.
inline void add_loss(Variable logits, Tensor labels, Criterion criterion = {}, float weight = 1) {
  add_loss(*logits.tape, {{},
                          criterion,
                          weight / static_cast<float>(logits.area()),
                          cast(logits, Tensor::f32),
                          labels});
}

}  // namespace ddp
