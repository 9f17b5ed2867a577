// A vision transformer's weights as others save them, made fit for timm's.
#pragma once

#include "app/settings/settings.h"
#include "engine/core/state_dict.h"

namespace ddp {

// Gives the tensors of Hugging Face's ViT timm's names, and joins query, key and value. It leaves
// any others as they are.
void rename_from_hugging_face(StateDict& weights);

// For the `wanted` images, where they have other patches than those of `trained_on`, or if the
// positions are not for those, than a square. Returns what it has done, if anything.
std::string resample_positions(StateDict& weights, const Ints& trained_on, const Ints& wanted);

}  // namespace ddp
