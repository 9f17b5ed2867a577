// Rewrites of a list, from which each backend takes those that it has kernels for. They change what
// is computed only in its rounding.
#pragma once

#include "engine/ops/op_list.h"

namespace ddp {

// Folds casts, flattening, activations, dropout and residual sums into the operations that produce
// their inputs or consume their results.
void fuse_layers(OpList& list);

// In a whole step: has backward update the weights, and drops the update. It does nothing unless
// the rule is plain SGD, nothing else reads the gradients, and each is one linear layer's.
void fuse_sgd(OpList& step);

}  // namespace ddp
