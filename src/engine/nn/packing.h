// The layers for samples of different lengths. ops/packing.h says how their tokens are packed.
#pragma once

#include "engine/nn/layers.h"

namespace ddp {

// Where the rows of some packed tensors would lie with padding.
struct RowOrigins {
  Tensor origins;
  int tokens = 0;  // that a sample has at most
};

struct Packing : RowOrigins {
  Tensor lengths, offsets;
  Variable positions;  // each row's place in its sample, as ids for an embedding
};

// `lengths` is (count, 1).
inline Packing pack(Tape& tape, Tensor lengths, int tokens) {
  const Variable positions = tape.packed_integers({.most = tokens});
  const PackTokens op{.tokens = tokens,
                      .lengths = lengths,
                      .offsets = tape.like(lengths),
                      .origins = tape.like(positions),
                      .positions = positions};
  tape.run(op);
  return {{op.origins, tokens}, lengths, op.offsets, positions};
}

// (count, tokens) -> (rows, 1)
inline Variable packed_ids(Tensor ids, const Packing& packing) {
  Tape* tape = packing.positions.tape;
  const Variable packed = tape->like(packing.origins);
  tape->run(PackIds{.padded = ids, .origins = packing.origins, .packed = packed});
  return packed;
}

// Each token gets the mask that it would have had with padding.
inline Variable dropout(Variable x, double probability, const RowOrigins& rows) {
  return masked(x,
                {.probability = static_cast<float>(probability),
                 .origins = rows.origins,
                 .tokens = rows.tokens},
                int64_t{rows.tokens} * x.cols());
}

// Some of the rows, packed anew. In both maps, -1 stands for none.
struct RowSelection : RowOrigins {
  Tensor row_of;   // for each selected row
  Tensor slot_of;  // for each of all rows
};

inline Variable select_rows(Variable x, const RowSelection& selection) {
  const Variable y = x.tape->like(selection.row_of.with_type(Tensor::f32),
                                  {selection.row_of.count(), 1, x.cols()});
  return x.tape->record(SelectRows{x, selection.row_of, y}, y, [=](Tensor dy) {
    x.tape->run(SelectRows{dy, selection.slot_of, x.tape->gradient(x)});
  });
}

// Fills y with the first or the last of x's rows.
inline Variable end_rows(bool are_last, Variable x, Variable y) {
  return x.tape->record(CopyRows{are_last, x, y}, y, [=](Tensor dy) {
    x.tape->run(CopyRows{are_last, dy, x.tape->gradient(x)});
  });
}

}  // namespace ddp
