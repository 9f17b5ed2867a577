// The layers of a binarised transformer.
#pragma once

#include "app/ops/binary_chains.h"
#include "engine/nn/transformer.h"

namespace ddp {

// A sum whose other term is a narrow tensor, repeated for it alone.
inline void fit(ChainFinder& finder, AddRepeated& stage) {
  Regroup repeat{};
  const auto add = finder.take<Add>([&](const Add& sum) {
    const Tensor other = sum.a.data == finder.value.data ? sum.b : sum.a;
    repeat = finder.flow.get_if<Regroup>(finder.flow.private_producer(other, SIZE_MAX))
                 .value_or(Regroup());
    return repeat.x && !repeat.are_adjacent && repeat.y.cols() == kWidening * repeat.x.cols() &&
           repeat.x.cols() % kChainColumnMultiple == 0;
  });
  if (!add) return;
  finder.take_producer_of(repeat.y);
  stage.terms[0] = repeat.x;
  finder.advance_to(add->y);
}

inline void fit(ChainFinder& finder, OutputMeans& stage) {
  const auto means = finder.take<Regroup>(
      [](const Regroup& op) { return op.are_adjacent && op.x.cols() == kWidening * op.y.cols(); });
  if (means) stage.y = means->y;
}

inline void offer_binary_chains(Tape& tape) {
  for (const Tape::FindChain kind :
       {find_chain<BinaryDense<1>>, find_chain<BinaryDense<3>>, find_chain<BinaryWidening>,
        find_chain<BinaryAttentionEnd>, find_chain<BinaryLayerEnd>})
    tape.offer_chain(kind);
}

inline Tensor per_column(const std::string& name, Variable x, float first = 0) {
  return x.tape->parameter({name, {x.cols()}, {Init::constant, first}});
}

// The sign of x plus a learned shift.
inline Variable sign(const std::string& move_name, Variable x) {
  return activate(x, Sign(), per_column(move_name, x));
}

inline Variable binary_linear(const std::string& name, Variable x, int out, bool has_bias) {
  Tape* tape = x.tape;
  const Init init = Init::for_fan_in(x.cols());
  const Tensor weight = tape->parameter({name + ".weight", {out, x.cols()}, init});
  const Variable binary = tape->like(weight);
  tape->record(BinaryWeight{weight, binary}, binary, [=](Tensor dy) {
    tape->run(BinaryWeightBackward{weight, dy, tape->weight_gradient(weight)});
  });
  return linear(x, binary, has_bias ? tape->parameter({name + ".bias", {out}, init}) : Variable());
}

inline Variable rprelu(const std::string& name, Variable x) {
  const Tensor move1 = per_column(name + ".move1", x);
  const Tensor slope = per_column(name + ".prelu.weight", x, 0.25F);
  return activate(x, Rprelu(), move1, slope, per_column(name + ".move2", x));
}

inline Variable layer_scale(const std::string& name, Variable x) {
  const Tensor alpha = per_column(name + ".alpha", x, 0.1F);
  return activate(x, LayerScale(), alpha, per_column(name + ".move", x));
}

// Widens x by repeating it, or narrows it by the means of neighbouring columns.
inline Variable regroup(Variable x, int cols) {
  if (cols == x.cols()) return x;
  const bool narrows = cols < x.cols();
  const float scale = narrows ? static_cast<float>(cols) / static_cast<float>(x.cols()) : 1;
  const Variable y = x.tape->like_with_cols(x, cols);
  return x.tape->record(
      Regroup{.are_adjacent = narrows, .scale = scale, .x = x, .y = y}, y, [=](Tensor dy) {
        x.tape->run(
            Regroup{.are_adjacent = narrows, .scale = scale, .x = dy, .y = x.tape->gradient(x)});
      });
}

inline Variable binary_attention(const std::string& clip_name, const std::vector<Variable>& qkv,
                                 int heads) {
  Tape* tape = qkv[0].tape;
  const Tensor clip = tape->parameter({clip_name, {}, {Init::constant, 0.005F}});
  const AttentionLayer layer(qkv, heads, {}, /*is_variant=*/true);
  const Variable y = layer.y;
  const Tensor unrounded = layer.form == AttentionForm::fused ? tape->like(y) : Variable();
  return tape->record(BinaryAttention{layer.forward, clip, unrounded}, y, [=](Tensor dy) {
    BinaryAttentionBackward backward{.attention = layer.backward(dy),
                                     .clip = clip,
                                     .parts = tape->like(y, {y.count(), 1, heads, y.area()}),
                                     .dclip = tape->weight_gradient(clip)};
    backward.attention.y = unrounded;
    tape->run(backward);
  });
}

}  // namespace ddp
