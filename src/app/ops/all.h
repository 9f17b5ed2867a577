// The operations that the application adds to the engine's. Their plain forms are compiled once
// each: for the host in host_forms.cpp, and for a GPU in gpu_forms.cu.
#pragma once

#include "app/ops/augment.h"
#include "app/ops/binary_chains.h"
#include "app/ops/text.h"

// clang-format off
#define DDP_CHAIN(X, Kind) X(Chain<Kind>) X(ChainBackward<Kind>)
#define DDP_FUNCTION(X, Function) \
  X(Activation<Function>) X(ActivationBackward<Function>) DDP_CHAIN(X, Pointwise<Function>)
#define DDP_FOR_EACH_OWN_OP(X) \
  X(Erase) X(DrawMix) X(MixImages) X(MixLabels) X(WeighSamples) \
  DDP_FUNCTION(X, Sign) DDP_FUNCTION(X, Rprelu) DDP_FUNCTION(X, LayerScale) \
  X(BinaryWeight) X(BinaryWeightBackward) X(Regroup) X(BinaryAttention) X(BinaryAttentionBackward) \
  DDP_CHAIN(X, BinaryDense<1>) DDP_CHAIN(X, BinaryDense<3>) DDP_CHAIN(X, BinaryWidening) \
  DDP_CHAIN(X, BinaryAttentionEnd) DDP_CHAIN(X, BinaryLayerEnd) \
  X(GatherText) X(ListMasked) X(CountLabels)
// clang-format on
