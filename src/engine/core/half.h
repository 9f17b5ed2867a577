#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "engine/core/anywhere.h"

namespace ddp {

// An fp16 has a sign, five bits of exponent and ten of fraction.
inline float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float magnitude = std::ldexp(exponent == 0 ? 2.0F * fraction : 1024.0F + fraction, exponent - 25);
  if (exponent == 31) magnitude = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 == 0 ? magnitude : -magnitude;
}

// A bf16 is the upper half of a float.
DDP_ANYWHERE inline float from_bf16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// To the nearest, and on a tie to the even one. A NaN stays a NaN.
DDP_ANYWHERE inline uint16_t to_bf16(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace ddp
