// How a backend finds the samples of a step.
#pragma once

#include <cstddef>
#include <cstdint>

#include "util/anywhere.h"

namespace ddp {

// All that changes from one step to the next. It lives in backend memory, so that a recorded step
// can be replayed without the host.
struct StepState {
  int64_t step = 0;      // optimizer steps done
  double loss_sum = 0;   // over this epoch's samples so far, on all ranks
  int32_t position = 0;  // samples done in this epoch
  float lr = 0;          // of the next step
  float step_loss = 0;   // the mean over the latest step's samples
};

struct ImageShape {
  int height = 0;
  int width = 0;
  int channels = 0;

  DDP_ANYWHERE int area() const { return height * width; }
  DDP_ANYWHERE std::ptrdiff_t features() const { return std::ptrdiff_t{area()} * channels; }
};

// torchvision's RandomCrop(size, padding=4) and RandomHorizontalFlip.
struct Augment {
  bool crop = false;
  bool flip = false;
  uint64_t seed = 0;
};

// The model's input is pixel * scale + shift.
struct Affine {
  float scale = 1;
  float shift = 0;
};

// A data set in backend memory. An image's features are its channels, one after the other.
struct Samples {
  const uint8_t* pixels = nullptr;  // (the whole set, features)
  const int32_t* labels = nullptr;  // (the whole set)
  const int32_t* order = nullptr;   // (count): those to take, in this epoch's order
  int count = 0;
  int features = 0;
  float scale = 1;  // of the first channel, at hand for the kernels of grey images
  float shift = 0;
  const Affine* affine = nullptr;  // (channels)
};

// Some of a rank's samples: row r is samples.order[state->position + first + r * stride].
struct Batch {
  Samples samples;
  const StepState* state = nullptr;
  int first = 0;
  int stride = 1;
  int rows = 0;
};

// Where a batch's row stands in this epoch's order.
DDP_ANYWHERE inline int64_t position_of(const Batch& batch, int row) {
  return int64_t{batch.state->position} + batch.first + int64_t{row} * batch.stride;
}

DDP_ANYWHERE inline const uint8_t* pixels_at(const Samples& samples, int64_t position) {
  return samples.pixels + int64_t{samples.order[position]} * samples.features;
}

DDP_ANYWHERE inline int32_t label_at(const Samples& samples, int64_t position) {
  return samples.labels[samples.order[position]];
}

}  // namespace ddp
