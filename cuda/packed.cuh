// Neighbouring elements of a row in accesses of up to 16 bytes, in either type. A load leaves them
// as memory has them, so that nothing waits for it until they are used.
#pragma once

#include "cuda/device.cuh"
#include "cuda/primitives.cuh"

namespace ddp::cuda {

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];
};

template <int kCount>
struct Packed {
  Words<kCount> words;
  bool is_bf16;

  DDP_DEVICE float operator[](int k) const {
    const uint32_t pair = words.at[k / 2];
    return __uint_as_float(!is_bf16 ? words.at[k] : k % 2 == 0 ? pair << 16 : pair & 0xffff0000);
  }
};

// `index` counts elements, and is a multiple of kCount.
template <int kCount>
DDP_DEVICE Packed<kCount> load_packed(const void* data, unsigned index, bool is_bf16) {
  Packed<kCount> loaded{{}, is_bf16};
  if (is_bf16) {
    const auto pairs = static_cast<const Words<kCount / 2>*>(data)[index / kCount];
    for (int w = 0; w < kCount / 2; ++w) loaded.words.at[w] = pairs.at[w];
  } else {
    loaded.words = static_cast<const Words<kCount>*>(data)[index / kCount];
  }
  return loaded;
}

// Stores the first kCount of the values.
template <int kCount, class Values>
DDP_DEVICE void store_packed(void* data, unsigned index, bool is_bf16, const Values& values) {
  if (is_bf16) {
    Words<kCount / 2> pairs;
    for (int w = 0; w < kCount / 2; ++w) pairs.at[w] = pack_bf16(values[2 * w], values[2 * w + 1]);
    static_cast<Words<kCount / 2>*>(data)[index / kCount] = pairs;
  } else {
    Words<kCount> words;
    for (int w = 0; w < kCount; ++w) words.at[w] = __float_as_uint(values[w]);
    static_cast<Words<kCount>*>(data)[index / kCount] = words;
  }
}

}  // namespace ddp::cuda
