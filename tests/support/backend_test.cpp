#include "support/backend_test.h"

#include <cfloat>

#include "engine/train/sampler.h"
#include "support/bf16_check.h"

namespace ddp {

std::vector<float> Fixture::get(Tensor tensor) {
  if (tensor.type == Tensor::f32) return get(tensor.as<float>(), tensor.size());
  const std::vector<int32_t> numbers = get(tensor.as<int32_t>(), tensor.size());
  return {numbers.begin(), numbers.end()};
}

Tensor Fixture::like(Tensor shape, float bound) {
  std::vector<float> values(shape.rows() * shape.cols());
  std::uniform_real_distribution<float> uniform(-bound, bound);
  for (float& value : values) value = uniform(random_);
  return holding(shape, values);
}

Tensor Fixture::holding(Tensor shape, const std::vector<float>& values) {
  std::vector<float> padded(shape.size());
  for (ptrdiff_t r = 0; r < shape.rows(); ++r) {
    std::copy_n(&values.at(r * shape.cols()), shape.cols(), &padded[r * shape.stride]);
  }
  shape.data = put(padded);
  return shape;
}

Tensor Fixture::labels(int count, int classes) {
  std::vector<int32_t> values(count);
  for (int32_t& label : values) label = static_cast<int32_t>(random_() % classes);
  return {put(values), {count, 1}, Tensor::i32};
}

MicroBatch Fixture::batch(int size, ImageShape image, int classes) {
  const StepState state{.step = 3, .loss_sum = 0, .position = 5, .lr = 0.25F};
  const int count = state.position + std::max(3 * size - 1, 1);
  const int features = image.channels * image.height * image.width;
  std::vector<uint8_t> pixels(static_cast<size_t>(count) * features);
  for (uint8_t& pixel : pixels) pixel = random_();
  std::vector<Affine> affine(image.channels);
  for (int c = 0; c < image.channels; ++c)
    affine[c] = {(2 + c % 2) / 255.0F, -0.75F - c % 3 / 4.0F};
  const Samples samples{.inputs = put(pixels),
                        .labels = labels(count, classes).as<int32_t>(),
                        .order = put(shuffled_order(count, 0, 0)),
                        .slots = put(shuffled_order(count, 0, 1)),
                        .count = count,
                        .features = features,
                        .affine = put(affine)};
  return {samples, put(std::vector{state}), /*first=*/1, /*stride=*/3, size, /*scale=*/0.125F};
}

bool Fixture::is_among(Tuned where) const {
  if (backend.details() == PlainBackend().details()) return false;
  return (where & (backend.device() == "cpu" ? kOnCpu : kOnGpu)) != 0;
}

void Fixture::run(const Op& op, Tuned where) {
  EXPECT_EQ(backend.form_of(op) == Form::tuned, is_among(where)) << "whether it has a tuned form";
  backend.run(op);
}

// Rounding errors add up like a random walk, each a part of the largest value.
double fp32_tolerance(int terms, double largest) {
  return 4 * FLT_EPSILON * std::sqrt(terms + 1) * std::max(largest, 1.0);
}

OpList step_with_update(Backend& backend, const Model& model, const Optimizer& optimizer) {
  OpList step = model.training_list();
  optimizer.record_update(step);
  backend.rewrite_step(step);
  return step;
}

Forward forward_of(ImageShape image, const std::function<void(Variable, Tensor)>& layers) {
  return [=](Tape& tape) {
    const int size = tape.micro_batch_size;
    const Variable x = tape.input({size, image.height, image.width, image.channels});
    const Tensor labels = tape.input({size, 1}, Tensor::i32);
    tape.run(Gather{{}, image, {}, x, labels});
    layers(x, labels);
    return labels;
  };
}

void BackendTest::need_convolutions() {
  try {
    OpList list;
    list.ops = {Conv{}};
    backend_->rewrite(list);
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
}

Backend* BackendTest::in_bf16() {
  if (!in_bf16_) in_bf16_ = GetParam().make_in_bf16();
  return in_bf16_.get();
}

void BackendTest::expect_plain_results(int terms, const std::function<Results(Fixture&)>& work) {
  auto plain = std::make_unique<PlainLike>(*backend_);
  if (Backend* gpu = in_bf16()) plain = std::make_unique<PlainBesideBf16>(*backend_, *gpu, terms);
  Fixture reference(*plain);
  Fixture tested(*backend_);
  const Results actual = work(tested);
  for (const auto& [name, expected] : work(reference)) {
    const double largest = largest_difference(expected, std::vector<float>(expected.size()));
    ASSERT_TRUE(std::isfinite(largest)) << name;
    EXPECT_LE(largest_difference(actual.at(name), expected), fp32_tolerance(terms, largest))
        << name;
  }
}

}  // namespace ddp
