#pragma once

#include <cstdint>

#include "engine/core/anywhere.h"

namespace ddp {

// Keeps the streams of one seed apart. Every run depends on these numbers, so they never change.
enum class Purpose : uint64_t {
  weights = 1,
  shuffle = 2,
  dropout = 3,
  validation = 4,
  synthetic = 5,
  augment = 6,
  resized_crop = 7,
  jitter = 8,
  erase = 9,
  mix = 10,
  passage = 11,
  masking = 12
};

// Counter-based random numbers (SplitMix64). Number n is a function of the key and n alone, so
// ranks, threads, backends and standard libraries all see the same ones.
class Random {
 public:
  DDP_ANYWHERE Random(uint64_t seed, Purpose purpose, uint64_t index)
      : key_(mix(mix(mix(seed) + static_cast<uint64_t>(purpose)) + index)) {}

  DDP_ANYWHERE uint64_t bits(uint64_t n) const { return mix(key_ + (n + 1) * 0x9e3779b97f4a7c15); }

  // In [0, 1).
  DDP_ANYWHERE float uniform(uint64_t n) const {
    return static_cast<float>(static_cast<int32_t>(bits(n) >> 40)) * 0x1p-24F;
  }

  // In [0, bound). From 63 bits, the remainder's bias is at most 2^-32.
  DDP_ANYWHERE int below(uint64_t n, int bound) const {
    return static_cast<int>((bits(n) >> 1) % bound);
  }

 private:
  DDP_ANYWHERE static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace ddp
