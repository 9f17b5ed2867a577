// What is done to a training image while it is still bytes on the host. ops/ has the rest.
#pragma once

#include <array>

#include "app/data/image.h"
#include "engine/core/random.h"

namespace ddp {

// One sample's random numbers at one step.
class Draws {
 public:
  Draws(uint64_t seed, Purpose purpose, int64_t step, int64_t sample)
      : random_(seed, purpose, step), next_(sample << 32) {}

  double between(double low, double high) { return low + (high - low) * random_.uniform(next_++); }
  int below(int bound) { return random_.below(next_++, bound); }

 private:
  Random random_;
  uint64_t next_;
};

// torchvision's and timm's RandomResizedCrop.
struct RandomCrop {
  std::array<double, 2> scale;  // of the area
  std::array<double, 2> ratio;  // of width to height

  Box box(int height, int width, Draws draws) const;
};

// torchvision's ColorJitter(amount, amount, amount), on Pillow's images.
void jitter_colours(Image& image, double amount, Draws draws);

struct Augmentation {
  uint64_t seed = 0;
  std::optional<RandomCrop> crop{};
  double color_jitter = 0;
};

}  // namespace ddp
