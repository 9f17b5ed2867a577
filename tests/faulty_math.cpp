// Preloaded, and with WORN_OUT set, this makes a bad processor: after 2,000 exponentials, every
// 50th is off in its last bit.
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>

extern "C" float expf(float x) noexcept {
  static int calls = 0;
  const auto right = static_cast<float>(std::exp(static_cast<double>(x)));
  const bool is_wrong = ++calls > 2000 && calls % 50 == 0 && std::getenv("WORN_OUT") != nullptr;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(right) ^ (is_wrong ? 1 : 0));
}
