#pragma once

#include "engine/core/random.h"

namespace ddp {

// Hands out a generator's numbers one after another, from number `first` on.
class Draws {
 public:
  explicit Draws(Random random, uint64_t first = 0) : random_(random), next_(first) {}

  float uniform() { return random_.uniform(next_++); }
  double between(double low, double high) { return low + (high - low) * uniform(); }
  int below(int bound) { return random_.below(next_++, bound); }

 private:
  Random random_;
  uint64_t next_;
};

}  // namespace ddp
