// A vision transformer's weights as others save them, made fit for timm's.
#pragma once

#include "app/settings/settings.h"
#include "engine/core/state_dict.h"

namespace ddp {

// Gives the tensors of Hugging Face's ViT timm's names, and joins query, key and value. It leaves
// any others as they are.
void rename_from_hugging_face(StateDict& weights);

// Resamples the position embeddings to the patches of the `wanted` images. They are taken to be for
// the images of `trained_on` if their count fits those, and else for a square. Returns a remark on
// what it has done, if anything.
std::string resample_positions(StateDict& weights, const Ints& trained_on, const Ints& wanted);

}  // namespace ddp
