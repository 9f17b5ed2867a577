// Every operation. loops.h says what one is made of.
#pragma once

#include <variant>
#include <vector>

#include "app/models/binary_ops.h"
#include "app/tasks/augment_ops.h"
#include "engine/ops/attention.h"
#include "engine/ops/batch_norm.h"
#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/fused.h"
#include "engine/ops/layer_norm.h"
#include "engine/ops/pooling.h"
#include "engine/ops/replicas.h"
#include "engine/ops/text.h"
#include "engine/ops/tokens.h"
#include "engine/ops/update.h"

namespace ddp {

template <class... Each>
std::variant<Each...> variant_of(std::tuple<Each...>);
template <class... Families>
using AnyOf = decltype(variant_of(std::tuple_cat(std::declval<Families>()...)));

using Op = AnyOf<InputOps, AugmentOps, ElementwiseOps, LinearOps, ConvolutionOps, PoolingOps,
                 BatchNormOps, TokenOps, AttentionOps, TextOps, BinaryOps, ReplicaOps,  //
                 LayerNormOps, LossOps, UpdateOps, FusedOps>;
using Ops = std::vector<Op>;

}  // namespace ddp
