#include "app/data/synthetic.h"

#include <cstring>
#include <vector>

#include "engine/core/random.h"

namespace ddp {

Dataset synthetic_images(int count, uint64_t seed) {
  constexpr int kSide = 28;
  constexpr int kClasses = 10;
  constexpr int kWords = kSide * kSide / 8;  // eight pixels are made at once
  constexpr uint64_t kEachPixel = 0x0101010101010101;
  const Random patterns(0, Purpose::synthetic, 0);
  const Random classes(seed, Purpose::synthetic, 1);
  const Random noises(seed, Purpose::synthetic, 2);

  Dataset data{.count = count, .height = kSide, .width = kSide, .classes = kClasses};
  uint8_t* pixels = data.allocate_pixels();
  std::vector<int32_t> labels(count);
  for (size_t sample = 0; sample < labels.size(); ++sample) {
    const int label = classes.below(sample, kClasses);
    labels[sample] = label;
    for (size_t i = sample * kWords; i < (sample + 1) * kWords; ++i) {
      // Noise of 0 to 223 and a pattern of 0 or 32 never carry into the next pixel.
      const uint64_t bits = noises.bits(i);
      const uint64_t noise = bits - (bits >> 3 & 31 * kEachPixel) - (bits >> 7 & kEachPixel);
      const uint64_t word = noise + (patterns.bits(label * kWords + i % kWords) & 32 * kEachPixel);
      std::memcpy(pixels + 8 * i, &word, sizeof word);
    }
  }
  data.set_labels(std::move(labels));
  return data;
}

Splits synthetic_data() { return {synthetic_images(60000, 1), synthetic_images(10000, 2)}; }

}  // namespace ddp
