// The operations that the application adds to the engine's. Their plain forms are compiled once
// each: for the host in host_forms.cpp, and for a GPU in gpu_forms.cu.
#pragma once

#include "app/ops/augment.h"
#include "app/ops/binary.h"
#include "app/ops/text.h"

// clang-format off
#define DDP_FOR_EACH_OWN_OP(X) \
  X(Erase) X(DrawMix) X(MixImages) X(MixLabels) \
  X(Sign) X(SignBackward) X(BinaryWeight) X(BinaryWeightBackward) X(Rprelu) X(RpreluBackward) \
  X(ShiftBackward) X(LayerScale) X(LayerScaleBackward) X(Regroup) \
  X(BinaryAttention) X(BinaryAttentionBackward) \
  X(GatherText) X(ListMasked) X(CountLabels)
// clang-format on
