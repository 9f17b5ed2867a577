#pragma once

#include "app/data/dataset.h"

namespace ddp {

// As --dataset names it.
constexpr const char* kSynthetic = "synthetic";

// A data set of MNIST's shape that needs no files, and is the same in every run. An image is its
// class's faint pattern under heavy noise.
Splits synthetic_data();
Dataset synthetic_images(int count, uint64_t seed);

}  // namespace ddp
