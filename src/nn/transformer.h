// The layers of transformers, on tokens: (count, tokens, cols).
#pragma once

#include "nn/layers.h"

namespace ddp {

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

// `x` is q, k and v, or one tensor that has them side by side. Only each sample's first `lengths`
// tokens are attended to, if that is given.
inline Variable attention(std::vector<Variable> x, int heads, Tensor lengths = {},
                          double dropout = 0) {
  Tape* tape = x[0].tape;
  for (Variable& each : x) each = cast(each, tape->product_type);
  const bool is_one = x.size() == 1;
  const int tokens = x[0].area();
  const int cols = x[0].cols() / (is_one ? 3 : 1);
  if (cols % heads != 0) {
    int fewer = heads;
    while (cols % fewer != 0) --fewer;
    throw bad_input(
        "a hidden size of {} does not divide into {} heads. Give --num-attention-heads {}, or "
        "--hidden-size {}.",
        cols, heads, fewer, std::max((cols + heads / 2) / heads, 1) * heads);
  }
  const auto qkv = [=](const auto& tensor_for) {
    const Tensor q = tensor_for(x[0]);
    return is_one ? Qkv{q, q, q, cols} : Qkv{q, tensor_for(x[1]), tensor_for(x[2])};
  };
  const auto square = [=, q = x[0]] {
    const Tensor wide = tape->like(q.with_type(Tensor::f32), {q.count(), tokens, tokens});
    return Square{wide, q.type == wide.type ? wide : tape->like(wide.with_type(q.type))};
  };
  const AttentionMask mask{
      {}, lengths, tape->training ? static_cast<float>(dropout) : 0, tape->seed, tape->units};
  if (mask.dropout != 0) tape->units += int64_t{heads} * tokens;
  const Variable y = tape->like(x[0], {x[0].count(), tokens, cols});
  tape->multiply_adds += 2.0 * static_cast<double>(y.rows()) * tokens * cols;
  const Attention forward{heads, mask, qkv(std::identity()), square(), y};
  return tape->record(forward, y, [=](Tensor dy) {
    tape->run(AttentionBackward{heads, mask, forward.x, square(), square(), dy,
                                qkv([&](Tensor of) { return tape->gradient(of); })});
  });
}

}  // namespace ddp
