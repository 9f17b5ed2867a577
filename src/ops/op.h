// Every operation. loops.h says what one is made of.
#pragma once

#include <variant>
#include <vector>

#include "ops/attention.h"
#include "ops/augment.h"
#include "ops/batch_norm.h"
#include "ops/binary.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/fused.h"
#include "ops/layer_norm.h"
#include "ops/pooling.h"
#include "ops/replicas.h"
#include "ops/text.h"
#include "ops/tokens.h"
#include "ops/update.h"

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
