#pragma once

#include <cmath>
#include <cstdint>

#include "util/anywhere.h"

namespace ddp {

// The learning rate as a function of the steps done, so that a recorded step can work it out.
struct Schedule {
  enum Kind { constant, cosine, linear };
  Kind kind = constant;
  double lr = 0;
  double min_lr = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;

  DDP_ANYWHERE double at(int64_t step) const {
    if (step < warmup_steps) return lr * (step + 1) / warmup_steps;
    if (kind == constant) return lr;
    if (step >= total_steps) return min_lr;
    const double done = static_cast<double>(step - warmup_steps) / (total_steps - warmup_steps);
    return min_lr + (lr - min_lr) * (kind == linear ? 1 - done : (1 + std::cos(M_PI * done)) / 2);
  }
};

}  // namespace ddp
