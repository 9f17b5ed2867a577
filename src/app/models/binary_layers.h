// The layers of a binarised transformer.
#pragma once

#include "app/ops/binary.h"
#include "engine/nn/transformer.h"

namespace ddp {

inline Tensor per_column(const std::string& name, Variable x, float first = 0) {
  return x.tape->parameter({name, {x.cols()}, {Init::constant, first}});
}

// The sign of x plus a learned shift.
inline Variable sign(const std::string& move_name, Variable x) {
  Tape* tape = x.tape;
  const Tensor move = per_column(move_name, x);
  const Variable y = tape->like(x);
  return tape->record(Sign{x, move, y}, y, [=](Tensor dy) {
    tape->run(SignBackward{.x = x,
                           .move = move,
                           .dy = dy,
                           .dmove = tape->weight_gradient(move),
                           .dx = tape->gradient(x)});
  });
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
  Tape* tape = x.tape;
  const Rprelu op{.x = x,
                  .move1 = per_column(name + ".move1", x),
                  .slope = per_column(name + ".prelu.weight", x, 0.25F),
                  .move2 = per_column(name + ".move2", x),
                  .y = tape->like(x)};
  return tape->record(op, {op.y, tape}, [=](Tensor dy) {
    tape->run(ShiftBackward{dy, tape->weight_gradient(op.move2)});
    tape->run(RpreluBackward{.x = x,
                             .move1 = op.move1,
                             .slope = op.slope,
                             .dy = dy,
                             .dmove1 = tape->weight_gradient(op.move1),
                             .dslope = tape->weight_gradient(op.slope),
                             .dx = tape->gradient(x)});
  });
}

inline Variable layer_scale(const std::string& name, Variable x) {
  Tape* tape = x.tape;
  const LayerScale op{.x = x,
                      .alpha = per_column(name + ".alpha", x, 0.1F),
                      .move = per_column(name + ".move", x),
                      .y = tape->like(x)};
  return tape->record(op, {op.y, tape}, [=](Tensor dy) {
    tape->run(LayerScaleBackward{.x = x,
                                 .alpha = op.alpha,
                                 .dy = dy,
                                 .dalpha = tape->weight_gradient(op.alpha),
                                 .dmove = tape->weight_gradient(op.move),
                                 .dx = tape->gradient(x)});
  });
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
  const AttentionLayer layer(qkv, heads);
  return tape->record(BinaryAttention{layer.forward, clip}, layer.y, [=](Tensor dy) {
    const Tensor parts = tape->like_with_cols(dy, heads);
    tape->run(BinaryAttentionBackward{.attention = layer.backward(dy),
                                      .clip = clip,
                                      .parts = parts,
                                      .dclip = tape->weight_gradient(clip)});
  });
}

}  // namespace ddp
