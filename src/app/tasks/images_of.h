#pragma once

#include "app/data/dataset.h"
#include "app/settings/settings.h"
#include "engine/train/image_loader.h"

namespace ddp {

// A data set as that model gets it.
inline Images images_of(const Dataset& data, const ModelDescription& model) {
  const std::vector<int> input = data.input();
  return {.shape = {.channels = input[0], .height = input[1], .width = input[2]},
          .count = data.count,
          .pixels = data.pixels,
          .labels = data.labels,
          .mean = model.mean,
          .std = model.std,
          .class_weights = data.class_weights};
}

}  // namespace ddp
