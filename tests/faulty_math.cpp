// Preloaded, this makes a bad processor.
#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string_view>

// With WORN_OUT set, after 2,000 exponentials every 50th is off in its last bit.
extern "C" float expf(float x) noexcept {
  static int calls = 0;
  const auto right = static_cast<float>(std::exp(static_cast<double>(x)));
  const bool is_wrong = ++calls > 2000 && calls % 50 == 0 && std::getenv("WORN_OUT") != nullptr;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(right) ^ (is_wrong ? 1 : 0));
}

// On the rank THROTTLED, each step's loss takes far longer than a busy machine could make it.
extern "C" double log(double x) noexcept {
  const char* throttled = std::getenv("THROTTLED");
  const char* rank = std::getenv("RANK");
  if (throttled != nullptr && rank != nullptr && std::string_view(throttled) == rank)
    usleep(100'000);
  return std::log2(x) * M_LN2;
}
