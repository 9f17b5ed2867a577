// Rewrites of a list of operations, from which each backend takes those that it has kernels for.
// They change what is computed only in its rounding. A tensor is known by its address.
#pragma once

#include "engine/ops/op.h"

namespace ddp {

// Folds flattening into the gather, and ReLUs, GELUs, casts and residual sums into their
// neighbours.
void fuse_layers(Ops& list);

// For kernels that keep attention's scores in tiles of their own, and need no memory for them.
void drop_squares(Ops& ops);

// Makes a Head of a last layer with at most so many outputs.
void fuse_head(Ops& list, int most_classes);

// Makes a Classifier of a Head on the gathered bytes.
void fuse_classifier(Ops& list);

// Has backward update the weights by plain SGD, and write no gradients. Returns false, having done
// nothing, unless each parameter belongs to one linear layer.
bool fuse_sgd(Ops& ops);

}  // namespace ddp
