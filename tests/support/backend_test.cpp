#include "support/backend_test.h"

#include <cfloat>

#include "cpu/plain_backend.h"
#include "data/sampler.h"

namespace ddp {

float* Bench::floats(size_t count, float bound) {
  std::vector<float> values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-bound, bound)(random_);
  return put(values);
}

Matrix Bench::matrix(int rows, int cols, float bound) {
  std::vector<float> values(Matrix{nullptr, rows, cols}.size());
  std::uniform_real_distribution<float> uniform(-bound, bound);
  for (int r = 0; r < rows; ++r) {
    std::generate_n(Matrix{values.data(), rows, cols}[r], cols, [&] { return uniform(random_); });
  }
  return {put(values), rows, cols};
}

LinearParams Bench::layer(int in, int out, bool relu) {
  const float bound = 1 / std::sqrt(static_cast<float>(in));
  return {matrix(out, in, bound), matrix(1, out), matrix(out, in), matrix(1, out), relu};
}

const int32_t* Bench::labels(int rows, int classes) {
  std::vector<int32_t> values(rows);
  for (int32_t& label : values) label = static_cast<int32_t>(random_() % classes);
  return put(values);
}

Batch Bench::batch(int rows, int features, int classes) {
  const StepState state{.step = 3, .loss_sum = 0, .position = 5, .lr = 0.25F};
  const int count = state.position + std::max(3 * rows - 1, 1);
  std::vector<uint8_t> pixels(static_cast<size_t>(count) * features);
  for (uint8_t& pixel : pixels) pixel = random_();
  const Samples samples{.pixels = put(pixels),
                        .labels = labels(count, classes),
                        .order = put(shuffled_order(count, 0, 0)),
                        .count = count,
                        .features = features,
                        .scale = 2.0F / 255,
                        .shift = -0.75F};
  return {samples, put(std::vector{state}), /*first=*/1, /*stride=*/3, rows};
}

void BackendTest::expect_plain_results(int terms, const std::function<Results(Bench&)>& work) {
  PlainBackend plain;
  Bench reference(plain);
  Bench tested(*backend_);
  const Results actual = work(tested);
  for (const auto& [name, expected] : work(reference)) {
    // Rounding errors add up like a random walk, each a part of the largest value.
    const double largest = largest_difference(expected, std::vector<float>(expected.size()));
    ASSERT_TRUE(std::isfinite(largest)) << name;
    EXPECT_LE(largest_difference(actual.at(name), expected),
              4 * FLT_EPSILON * std::sqrt(terms + 1) * std::max(largest, 1.0))
        << name;
  }
}

}  // namespace ddp
