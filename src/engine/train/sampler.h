// Who trains on what. An epoch is one permutation of the training set, and a step takes its next
// samples, the global batch. Rank r of R takes that batch's positions r, r + R, ... Nothing is
// padded or repeated, so the number of ranks does not change what is learnt.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/core/random.h"

namespace ddp {

inline std::vector<int32_t> file_order(int count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Fisher and Yates's shuffle.
inline std::vector<int32_t> permutation(int count, const Random& random) {
  std::vector<int32_t> order = file_order(count);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i, i + 1)]);
  return order;
}

// The i-th of a permutation that is too long to keep. A Feistel network permutes all numbers of so
// many bits, and is applied again until the result is below `count` (cycle walking).
inline int64_t permuted(int64_t i, int64_t count, const Random& random) {
  const int half = std::max<int>((std::bit_width(static_cast<uint64_t>(count)) + 1) / 2, 3);
  const int64_t mask = (int64_t{1} << half) - 1;
  do {
    for (int round = 0; round < 8; ++round)
      i = (i & mask) << half |
          ((i >> half ^ static_cast<int64_t>(random.bits((i & mask) * 8 + round))) & mask);
  } while (i >= count);
  return i;
}

// Every rank works out the same order for itself.
inline std::vector<int32_t> shuffled_order(int count, uint64_t seed, int64_t epoch) {
  return permutation(count, Random(seed, Purpose::shuffle, epoch));
}

// The samples to train on and those held out, each in file order.
struct Partition {
  std::vector<int32_t> train;
  std::vector<int32_t> held_out;
};

inline Partition hold_out_by_position(int held_out, int count, uint64_t seed) {
  const std::vector<int32_t> places = permutation(count, Random(seed, Purpose::validation, 0));
  Partition parts;
  for (int i = 0; i < count; ++i)
    (places[i] < held_out ? parts.held_out : parts.train).push_back(i);
  return parts;
}

// The ranks take turns at a global batch, in chunks of one sample. In a reproducible run a chunk is
// a micro-batch.
constexpr int rank_of_sample(int place, int ranks, int chunk_size = 1) {
  return place / chunk_size % ranks;
}

// How many samples of a global batch fall to `rank`. Rank 0 gets the most; others may get none.
constexpr int rank_batch_size(int global_batch_size, int rank, int ranks, int64_t chunk_size = 1) {
  const int64_t round = ranks * chunk_size;
  return static_cast<int>(
      global_batch_size / round * chunk_size +
      std::clamp<int64_t>(global_batch_size % round - rank * chunk_size, 0, chunk_size));
}

}  // namespace ddp
