// The layers of transformers, on tokens: (count, tokens, cols).
#pragma once

#include "engine/nn/packing.h"

namespace ddp {

constexpr float kInitStd = 0.02F;

// A linear layer with normal weights and a bias of zeros, as is usual in transformers.
inline Variable dense(const std::string& name, Variable x, int out, float std = kInitStd,
                      bool has_bias = true) {
  const Tensor weight = x.tape->parameter({name + ".weight", {out, x.cols()}, {Init::normal, std}});
  return linear(x, weight, has_bias ? x.tape->parameter({name + ".bias", {out}}) : Variable());
}

// Several such layers on the same input, as one product that has their outputs side by side. If
// only some of them are frozen, each has a product of its own.
inline std::vector<Variable> dense_together(const std::vector<std::string>& names, Variable x,
                                            int out) {
  Tape* tape = x.tape;
  std::vector<ParameterLayout::Parameter> weights, biases;
  std::set<std::pair<bool, bool>> frozen;
  for (const std::string& name : names) {
    weights.push_back({name + ".weight", {out, x.cols()}, {Init::normal, kInitStd}});
    biases.push_back({name + ".bias", {out}});
    for (const auto* parts : {&weights, &biases}) tape->number_of(parts->back().name);
    frozen.emplace(tape->is_frozen(weights.back().name), tape->is_frozen(biases.back().name));
  }
  if (frozen.size() == 1) {
    const Tensor weight = tape->parameters(weights);
    return {linear(x, weight, tape->parameters(biases))};
  }
  std::vector<Variable> outputs(names.size());
  std::ranges::transform(names, outputs.begin(), [&](auto& name) { return dense(name, x, out); });
  return outputs;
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

// Makes attention's tensors. `x` is q, k and v, or one tensor that has them side by side.
class AttentionLayer {
 public:
  // A variant of attention has no tiled kernel.
  AttentionLayer(std::vector<Variable> x, int heads, AttentionMask mask = {},
                 bool is_variant = false)
      : tape_(x[0].tape),
        x_(std::move(x)),
        cols_(x_[0].cols() / (x_.size() == 1 ? 3 : 1)),
        heads_(heads),
        is_packed_(mask.offsets) {
    if (cols_ % heads != 0) {
      int fewer = heads;
      while (cols_ % fewer != 0) --fewer;
      throw bad_input("a hidden size of {} does not divide into {} heads.", cols_, heads)
          .with(advice::kHeadsOrWidth, fewer, std::max((cols_ + heads / 2) / heads, 1) * heads);
    }
    y = tape_->like_with_cols(x_[0], cols_);
    tokens_ = mask.tokens_of(y);
    samples_ = mask.offsets ? mask.offsets : y;
    form = tape_->attention_form({nullptr, {samples_.count(), tokens_, cols_}}, heads);
    if (is_variant && form == AttentionForm::tiled) form = AttentionForm::head_by_head;
    forward = {.heads = heads,
               .mask = mask,
               .x = qkv(std::identity()),
               .scores = scores(),
               .y = y,
               .stacked = stacked(4)};
    if (form != AttentionForm::fused) return;
    forward.fused.log_sums = scratch({samples_.count(), 1, heads, padded()});
    if (mask.dropout != 0)
      forward.fused.dropped =
          scratch({samples_.count(), heads, padded(), padded() / 32}, Tensor::i32);
  }

  AttentionBackward backward(Tensor dy) const {
    AttentionBackward op{.heads = heads_,
                         .mask = forward.mask,
                         .x = forward.x,
                         .scores = scores(),
                         .gradient = scores(),
                         .dy = dy,
                         .dx = qkv([&](Tensor of) { return tape_->gradient(of); }),
                         .stacked = stacked(7),
                         .fused = forward.fused};
    if (form != AttentionForm::fused) return op;
    op.y = y;
    if (padded() > FusedAttention::kTile)
      op.partial_dq = scratch({samples_.count(), heads_, padded(), cols_ / heads_});
    return op;
  }

  Variable y;
  AttentionForm form;
  Attention forward{};

 private:
  int padded() const { return FusedAttention::padded(tokens_); }
  int heads_at_once() const { return form == AttentionForm::batched ? heads_ : 1; }
  bool is_one_kernel() const {
    return form == AttentionForm::tiled || form == AttentionForm::fused;
  }

  Tensor scratch(std::initializer_list<int> shape, Tensor::Type type = Tensor::f32) const {
    return tape_->like(samples_.with_type(type), shape);
  }

  Qkv qkv(const std::function<Tensor(Tensor)>& tensor_for) const {
    const Tensor q = tensor_for(x_[0]);
    return x_.size() == 1 ? Qkv{q, q, q, cols_} : Qkv{q, tensor_for(x_[1]), tensor_for(x_[2])};
  }

  Scores scores() const {
    if (is_one_kernel()) return {};
    const Tensor fp32 = scratch({samples_.count(), heads_at_once() * tokens_, tokens_});
    return {fp32, tape_->like(fp32)};
  }

  Tensor stacked(int parts) const {
    if (is_one_kernel() || (heads_at_once() == 1 && !is_packed_)) return {};
    return scratch({samples_.count(), parts * heads_at_once() * tokens_, cols_ / heads_at_once()});
  }

  Tape* tape_;
  std::vector<Variable> x_;
  int cols_, heads_;
  bool is_packed_;
  int tokens_ = 0;
  Tensor samples_;  // any tensor whose first dimension is the samples
};

// The mask says which keys a query sees: {.is_causal = true}, {.lengths = ...} or mask_of(packing).
inline Variable attention(const std::vector<Variable>& x, int heads, AttentionMask mask = {},
                          double dropout = 0) {
  Tape* tape = x[0].tape;
  mask.dropout = tape->training ? static_cast<float>(dropout) : 0;
  mask.seed = tape->seed;
  mask.first_unit = tape->dropout_units;
  if (mask.dropout != 0) tape->dropout_units += int64_t{heads} * mask.tokens_of(x[0]);
  const AttentionLayer layer(x, heads, mask);
  return tape->record(layer.forward, layer.y, [=](Tensor dy) { tape->run(layer.backward(dy)); });
}

// Each token of packed tensors attends to those of its own sample.
inline AttentionMask mask_of(const Packing& packing) {
  return {.lengths = packing.lengths, .offsets = packing.offsets, .longest = packing.tokens};
}

}  // namespace ddp
