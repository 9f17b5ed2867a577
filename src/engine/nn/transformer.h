// The layers of transformers, on tokens: (count, tokens, cols).
#pragma once

#include "engine/nn/layers.h"

namespace ddp {

constexpr float kInitStd = 0.02F;

// A linear layer that starts as timm's and Hugging Face's transformers do.
inline Variable dense(const std::string& name, Variable x, int out, float std = kInitStd,
                      bool has_bias = true) {
  const Tensor weight = x.tape->parameter({name + ".weight", {out, x.cols()}, {Init::normal, std}});
  return linear(x, weight, has_bias ? x.tape->parameter({name + ".bias", {out}}) : Variable());
}

// Conv2d with a stride of its size, as a linear layer on the patches. images -> tokens
inline Variable patch_embedding(const std::string& name, Variable x, int out, int size) {
  for (const int side : {x.height(), x.width()}) {
    if (side % size == 0) continue;
    const auto down = [&](int extent) { return std::max(extent / size, 1) * size; };
    const auto up = [&](int extent) { return (extent + size - 1) / size * size; };
    const auto text = [&](const auto& round) {
      return x.height() == x.width() ? std::to_string(round(side))
                                     : fmt::format("{}x{}", round(x.height()), round(x.width()));
    };
    throw bad_input("images of {}x{} do not divide into patches of {}. Give --image-size {}{}.",
                    x.height(), x.width(), size, text(down),
                    text(down) == text(up) ? "" : " or " + text(up));
  }
  Tape* tape = x.tape;
  const int in = size * size * x.cols();
  const Init init = Init::for_fan_in(in);
  const Tensor filters = tape->parameter({name + ".weight", {out, x.cols(), size, size}, init});
  const Variable patches =
      tape->like(x.with_type(tape->product_type), {x.count(), x.area() / (size * size), in});
  tape->record(Patches{size, x, patches}, patches, [=](Tensor dy) {
    tape->run(Patches{size, tape->gradient(x), dy, /*backward=*/true});
  });
  return linear(patches, matrix_at(filters.data, out, in, in),
                tape->parameter({name + ".bias", {out}, init}));
}

// A learned token before each sample's own.
inline Variable prepend_token(const std::string& name, Variable x, Init init) {
  Tape* tape = x.tape;
  const Tensor token = tape->parameter({name, {1, 1, x.cols()}, init, /*decays=*/false});
  const Variable y = tape->like(x.with_type(Tensor::f32), {x.count(), x.area() + 1, x.cols()});
  return tape->record(ShiftTokens{-1, x, token, y}, y, [=](Tensor dy) {
    tape->run(SumSamples{dy, tape->weight_gradient(token)});
    if (const Tensor dx = tape->gradient_if_needed(x)) tape->run(ShiftTokens{1, dy, {}, dx});
  });
}

// tokens -> (count, cols)
inline Variable first_token(Variable x) {
  const Variable y = x.tape->like(x, {x.count(), x.cols()});
  return x.tape->record(ShiftTokens{0, x, {}, y}, y, [=](Tensor dy) {
    x.tape->run(ShiftTokens{0, dy, {}, x.tape->gradient(x)});
  });
}

// `table` has a row for each token, or more.
inline Variable add_positions(Variable x, Tensor table) {
  Tape* tape = x.tape;
  const Variable y = tape->like(x.with_type(Tensor::f32));
  return tape->record(AddPositions{x, table, y}, y, [=](Tensor dy) {
    tape->run(SumSamples{dy, tape->weight_gradient(table)});
    tape->add_gradient(x, dy);
  });
}

// By its name in a Hugging Face config.json. None is the exact GELU.
inline Variable activation(Variable x, const std::string& name) {
  return name == "relu" ? relu(x) : gelu(x, {.by_tanh = name.starts_with("gelu_")});
}

// Makes attention's tensors. `x` is q, k and v, or one tensor that has them side by side.
class AttentionLayer {
 public:
  AttentionLayer(std::vector<Variable> x, int heads, AttentionMask mask = {})
      : tape_(x[0].tape), x_(std::move(x)), cols_(x_[0].cols() / (x_.size() == 1 ? 3 : 1)) {
    if (cols_ % heads != 0) {
      int fewer = heads;
      while (cols_ % fewer != 0) --fewer;
      throw bad_input(
          "a hidden size of {} does not divide into {} heads. Give --num-attention-heads {}, or "
          "--hidden-size {}.",
          cols_, heads, fewer, std::max((cols_ + heads / 2) / heads, 1) * heads);
    }
    for (Variable& each : x_) each = cast(each, tape_->product_type);
    y = tape_->like(x_[0].with_cols(cols_));
    tape_->multiply_adds += 2.0 * static_cast<double>(y.rows()) * y.area() * cols_;
    forward = {heads, mask, qkv(std::identity()), square(), y};
  }

  AttentionBackward backward(Tensor dy) const {
    return {forward.heads, forward.mask, forward.x, square(), square(), dy, qkv([&](Tensor of) {
              return tape_->gradient(of);
            })};
  }

  Variable y;
  Attention forward{};

 private:
  Qkv qkv(const std::function<Tensor(Tensor)>& tensor_for) const {
    const Tensor q = tensor_for(x_[0]);
    return x_.size() == 1 ? Qkv{q, q, q, cols_} : Qkv{q, tensor_for(x_[1]), tensor_for(x_[2])};
  }

  Square square() const {
    const Tensor wide = tape_->like(y.with_type(Tensor::f32).with_cols(y.area()));
    return {wide, y.type == wide.type ? wide : tape_->like(wide.with_type(y.type))};
  }

  Tape* tape_;
  std::vector<Variable> x_;
  int cols_;
};

// Only each sample's first `lengths` tokens are attended to, if that is given.
inline Variable attention(const std::vector<Variable>& x, int heads, Tensor lengths = {},
                          double dropout = 0) {
  Tape* tape = x[0].tape;
  const AttentionMask mask{
      {}, lengths, tape->training ? static_cast<float>(dropout) : 0, tape->seed, tape->units};
  if (mask.dropout != 0) tape->units += int64_t{heads} * x[0].area();
  const AttentionLayer layer(x, heads, mask);
  return tape->record(layer.forward, layer.y, [=](Tensor dy) { tape->run(layer.backward(dy)); });
}

}  // namespace ddp
