// The layers of transformers, on tokens: (count, tokens, cols).
#pragma once

#include "engine/nn/layers.h"

namespace ddp {

constexpr float kInitStd = 0.02F;

// A linear layer with normal weights and a bias of zeros, as is usual in transformers.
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
    throw bad_input("images of {}x{} do not divide into patches of {}.", x.height(), x.width(),
                    size)
        .with(advice::kImageSizes, text(down) + (text(down) == text(up) ? "" : " or " + text(up)));
  }
  Tape* tape = x.tape;
  const int in = size * size * x.cols();
  const Init init = Init::for_fan_in(in);
  const Tensor filters = tape->parameter({name + ".weight", {out, x.cols(), size, size}, init});
  const Variable patches = tape->like(x, {x.count(), x.area() / (size * size), in});
  tape->record(Patches{.size = size, .images = x, .tokens = patches}, patches, [=](Tensor dy) {
    tape->run(Patches{.size = size, .images = tape->gradient(x), .tokens = dy, .backward = true});
  });
  return linear(patches, matrix_at(filters.data, out, in, in),
                tape->parameter({name + ".bias", {out}, init}));
}

// A learned token before each sample's own.
inline Variable prepend_token(const std::string& name, Variable x, Init init) {
  Tape* tape = x.tape;
  const Tensor token = tape->parameter({name, {1, 1, x.cols()}, init, /*decays=*/false});
  const Variable y = tape->like(x, {x.count(), x.area() + 1, x.cols()});
  return tape->record(ShiftTokens{.offset = -1, .x = x, .filler = token, .y = y}, y,
                      [=](Tensor dy) {
                        tape->run(SumSamples{dy, tape->weight_gradient(token)});
                        if (const Tensor dx = tape->gradient_if_needed(x))
                          tape->run(ShiftTokens{.offset = 1, .x = dy, .y = dx});
                      });
}

// tokens -> (count, cols)
inline Variable first_token(Variable x) {
  const Variable y = x.tape->like(x, {x.count(), x.cols()});
  return x.tape->record(ShiftTokens{.x = x, .y = y}, y, [=](Tensor dy) {
    x.tape->run(ShiftTokens{.x = dy, .y = x.tape->gradient(x)});
  });
}

// `table` has a row for each token, or more.
inline Variable add_positions(Variable x, Tensor table) {
  Tape* tape = x.tape;
  const Variable y = tape->like(x);
  return tape->record(AddPositions{x, table, y}, y, [=](Tensor dy) {
    tape->run(SumSamples{dy, tape->weight_gradient(table)});
    tape->add_gradient(x, dy);
  });
}

// ids (count, tokens) -> (count, tokens, the table's cols). The padding's row gets no gradient.
inline Variable embedding(Variable ids, Tensor table, int padding_id = -1) {
  Tape* tape = ids.tape;
  const Variable y =
      tape->like(ids.with_type(Tensor::f32), {ids.count(), ids.cols(), table.cols()});
  return tape->record(Embedding{table, ids, y}, y, [=](Tensor dy) {
    tape->run(EmbeddingBackward{
        .ids = ids, .dy = dy, .dtable = tape->weight_gradient(table), .padding_id = padding_id});
  });
}

// Some of each sample's tokens, in a fixed number of slots. In both maps, -1 stands for none.
struct TokenSelection {
  Tensor slot_of;   // (count, tokens)
  Tensor token_of;  // (count, slots)
};

// tokens -> (count, slots, cols)
inline Variable select_tokens(Variable x, TokenSelection selection) {
  const Variable y = x.tape->like(x, {x.count(), selection.token_of.cols(), x.cols()});
  return x.tape->record(SelectTokens{x, selection.token_of, y}, y, [=](Tensor dy) {
    x.tape->run(SelectTokens{dy, selection.slot_of, x.tape->gradient(x)});
  });
}

// Makes attention's tensors. `x` is q, k and v, or one tensor that has them side by side.
class AttentionLayer {
 public:
  AttentionLayer(std::vector<Variable> x, int heads, AttentionMask mask = {})
      : tape_(x[0].tape), x_(std::move(x)), cols_(x_[0].cols() / (x_.size() == 1 ? 3 : 1)) {
    if (cols_ % heads != 0) {
      int fewer = heads;
      while (cols_ % fewer != 0) --fewer;
      throw bad_input("a hidden size of {} does not divide into {} heads.", cols_, heads)
          .with(advice::kHeadsOrWidth, fewer, std::max((cols_ + heads / 2) / heads, 1) * heads);
    }
    y = tape_->like_with_cols(x_[0], cols_);
    forward = {.heads = heads, .mask = mask, .x = qkv(std::identity()), .scores = scores(), .y = y};
  }

  AttentionBackward backward(Tensor dy) const {
    return {.heads = forward.heads,
            .mask = forward.mask,
            .x = forward.x,
            .scores = scores(),
            .gradient = scores(),
            .dy = dy,
            .dx = qkv([&](Tensor of) { return tape_->gradient(of); })};
  }

  Variable y;
  Attention forward{};

 private:
  Qkv qkv(const std::function<Tensor(Tensor)>& tensor_for) const {
    const Tensor q = tensor_for(x_[0]);
    return x_.size() == 1 ? Qkv{q, q, q, cols_} : Qkv{q, tensor_for(x_[1]), tensor_for(x_[2])};
  }

  Scores scores() const {
    const Tensor fp32 = tape_->like_with_cols(y, y.area());
    return {fp32, tape_->like(fp32)};
  }

  Tape* tape_;
  std::vector<Variable> x_;
  int cols_;
};

// Only each sample's first `lengths` tokens are attended to, if that is given.
inline Variable attention(const std::vector<Variable>& x, int heads, Tensor lengths = {},
                          double dropout = 0) {
  Tape* tape = x[0].tape;
  const AttentionMask mask{.lengths = lengths,
                           .dropout = tape->training ? static_cast<float>(dropout) : 0,
                           .seed = tape->seed,
                           .first_unit = tape->dropout_units};
  if (mask.dropout != 0) tape->dropout_units += int64_t{heads} * x[0].area();
  const AttentionLayer layer(x, heads, mask);
  return tape->record(layer.forward, layer.y, [=](Tensor dy) { tape->run(layer.backward(dy)); });
}

}  // namespace ddp
