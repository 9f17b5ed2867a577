#pragma once

#include <cmath>
#include <cstdint>

namespace ddp {

// An fp16 has a sign, five bits of exponent and ten of fraction.
inline float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = std::ldexp(exponent == 0 ? 2.0F * fraction : 1024.0F + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 == 0 ? size : -size;
}

}  // namespace ddp
