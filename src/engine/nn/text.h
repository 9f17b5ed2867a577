// The layers that text models add to those of transformers.
#pragma once

#include "engine/nn/transformer.h"

namespace ddp {

// Each sample's masked tokens, in a fixed number of slots. See ListMasked.
struct MaskedTokens {
  Tensor slot_of, token_of;
};

struct TextInputs {
  Variable ids, segments;  // (count, tokens)
  Tensor lengths;          // (count, 1)
  int padding_id;
  MaskedTokens masked;
};

struct TextLogits {
  Variable tokens;  // (count, slots, vocabulary)
  Variable order;   // (count, 2): whether the halves are in their order, or swapped
};

// ids (count, tokens) -> (count, tokens, the table's cols)
inline Variable embedding(Variable ids, Tensor table, int padding_id = -1) {
  Tape* tape = ids.tape;
  const Variable y =
      tape->like(ids.with_type(Tensor::f32), {ids.count(), ids.cols(), table.cols()});
  return tape->record(Embedding{table, ids, y}, y, [=](Tensor dy) {
    tape->run(EmbeddingBackward{ids, dy, tape->weight_gradient(table), padding_id});
  });
}

// tokens -> (count, slots, cols)
inline Variable select_tokens(Variable x, MaskedTokens masked) {
  const Variable y = x.tape->like(x, {x.count(), masked.token_of.cols(), x.cols()});
  return x.tape->record(SelectTokens{x, masked.token_of, y}, y, [=](Tensor dy) {
    x.tape->run(SelectTokens{dy, masked.slot_of, x.tape->gradient(x)});
  });
}

inline Variable tanh(Variable x) {
  const Variable y = x.tape->like(x);
  return x.tape->record(Activation<Tanh>{x, y}, y, [=](Tensor dy) {
    x.tape->run(ActivationBackward<Tanh>{y, dy, x.tape->gradient(x)});
  });
}

}  // namespace ddp
