#include <cfloat>

#include "app/tasks/classification.h"
#include "engine/nn/transformer.h"
#include "engine/ops/gpu.h"
#include "engine/train/counting_backend.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

// cuBLAS is allowed to round the factors, not obliged to. So this has no lower bound.
TEST(Gpu, ProductsStayWithinTheRoundingOfTheirFactors) {
  const std::string problem = inspect_gpus(0, 1).problem;
  if (!problem.empty()) GTEST_SKIP() << problem;
  constexpr int kRows = 64;
  constexpr int kIn = 48;
  constexpr int kOut = 40;
  // A whole unit of the last place that is kept, since tensor cores may truncate.
  for (const auto& [precision, unit] :
       {std::pair(Precision::fp32, 0.0), std::pair(Precision::tf32, 0x1p-10)}) {
    std::unique_ptr<Backend> backend;
    try {
      backend = make_gpu_backend(0, precision, /*fuse=*/true);
    } catch (const Error& error) {
      if (error.status != Status::bad_input) throw;
      GTEST_SKIP() << error.what();
    }
    Fixture fixture(*backend);
    const Tensor x = fixture.tensor({kRows, kIn});
    const Tensor y = fixture.tensor({kRows, kOut});
    const Linear layer{x, fixture.tensor({kOut, kIn}), fixture.tensor({kOut}, /*bound=*/0), y};
    fixture.run(layer, kOnGpu);

    const std::vector<float> xs = fixture.get(x);
    const std::vector<float> weights = fixture.get(layer.weight);
    const std::vector<float> ys = fixture.get(y);
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kOut; ++c) {
        double exact = 0;
        double magnitude = 0;
        for (int i = 0; i < kIn; ++i) {
          const double term = double{xs[r * x.stride + i]} * weights[c * x.stride + i];
          exact += term;
          magnitude += std::abs(term);
        }
        ASSERT_NEAR(ys[r * y.stride + c], exact,
                    (2 * unit + unit * unit + kIn * FLT_EPSILON) * magnitude)
            << "unit " << unit << ", row " << r << ", column " << c;
      }
    }
  }
}

class MixedPrecision : public testing::Test {
 protected:
  void SetUp() override {
    const std::string problem = inspect_gpus(0, 1).problem;
    if (!problem.empty()) GTEST_SKIP() << problem;
    try {
      OpList list;
      list.ops = {Conv{}};
      make_gpu_backend(0, Precision::bf16, /*fuse=*/true)->rewrite(list);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  using Gradients = std::map<std::string, std::vector<float>>;

  // Of two micro-batches.
  static Gradients gradients(Precision precision, bool fuse, ImageShape image,
                             const Forward& forward) {
    const auto backend = make_gpu_backend(0, precision, fuse);
    Model model(*backend, forward, 6);
    model.load_state_dict(model.random_state_dict(/*seed=*/1));
    Fixture fixture(*backend);
    for (const bool is_first : {true, false}) {
      MicroBatch batch = fixture.batch(is_first ? 6 : 5, image, 3);
      batch.is_first = is_first;
      model.backpropagate(batch);
    }
    Gradients all;
    for (const auto& parameter : model.layout().parameters()) {
      const Tensor own = parameter.at(&model.gradients_and_loss()[parameter.offset]);
      for (int r = 0; r < own.rows(); ++r)
        std::ranges::copy(fixture.get(own[r], own.cols()), std::back_inserter(all[parameter.name]));
    }
    return all;
  }

  static double relative_error(const std::vector<float>& values, const std::vector<float>& exact) {
    double error = 0;
    double size = 0;
    for (size_t i = 0; i < exact.size(); ++i) {
      error += std::pow(values[i] - exact[i], 2);
      size += std::pow(exact[i], 2);
    }
    return std::sqrt(error / size);
  }

  static double share_of_memory(const std::string& name, const Ints& input) {
    const Classification task({.input = input, .model = name, .classes = 10}, {});
    const auto bytes_a_sample = [&](Precision precision) {
      const auto bytes_for = [&](int samples) {
        const auto gpu = make_gpu_backend(0, precision, /*fuse=*/true);
        CountingBackend backend(*gpu);
        const Model model(backend, task.as_forward(), samples);
        return backend.total_bytes;
      };
      return bytes_for(40) - bytes_for(32);
    };
    return bytes_a_sample(Precision::bf16) / bytes_a_sample(Precision::fp32);
  }
};

TEST_F(MixedPrecision, RoundsToTheNearestAndTiesToEven) {
  const auto backend = make_gpu_backend(0, Precision::bf16, /*fuse=*/true);
  Fixture fixture(*backend);
  const auto narrowed = [&](const Tensor& wide) {
    const Tensor narrow = fixture.like(wide, 0).with_type(Tensor::bf16);
    fixture.run(Cast{wide, narrow}, kOnGpu);
    return narrow;
  };
  const Tensor x = fixture.holding({1, 5}, {1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1.01p-8F, -3e38F, NAN});
  fixture.run(Cast{narrowed(x), x}, kOnGpu);
  EXPECT_THAT(fixture.get(x[0], 5),
              testing::ElementsAre(1, 1 + 0x1p-6F, 1 + 0x1p-7F, -0x1.c4p127F, testing::IsNan()));

  // So does a product's result: 256 + 1 and 256 + 3.
  const Tensor y = fixture.tensor({1, 2}, 0);
  const Tensor narrow = narrowed(y);
  fixture.run(Linear{narrowed(fixture.holding({1, 2}, {256, 1})),
                     narrowed(fixture.holding({2, 2}, {1, 1, 1, 3})),
                     {},
                     narrow},
              kOnGpu);
  fixture.run(Cast{narrow, y}, kOnGpu);
  EXPECT_THAT(fixture.get(y[0], 2), testing::ElementsAre(256, 260));
}

// Attention is fused at the first width. The last has no chains either.
TEST_F(MixedPrecision, EachOfATransformersGradientsIsCloseToThatInFp32) {
  for (const int width : {64, 16, 6}) {
    const Forward forward = forward_of({1, 6, 4}, [&](Variable x, Tensor labels) {
      x = prepend_token("token", patch_embedding("patches", x, width, 2), {Init::normal, 1});
      x = add_positions(x, x.tape->parameter({"positions", {x.area(), width}, {Init::normal, 1}}));
      const Variable y = attention({linear("qkv", layer_norm("norm1", x), 3 * width)}, 2, {}, 0.1);
      x = x + drop_path(linear("proj", y, width), 0.2);
      x = x + linear("fc2", gelu(linear("fc1", layer_norm("norm2", x), 24)), width);
      add_loss(linear("head", layer_norm("norm", first_token(x)), 3), labels);
    });
    const Gradients exact = gradients(Precision::fp32, true, {1, 6, 4}, forward);
    for (const bool fuse : {true, false}) {
      for (const auto& [name, mixed] : gradients(Precision::bf16, fuse, {1, 6, 4}, forward)) {
        EXPECT_THAT(relative_error(mixed, exact.at(name)),
                    testing::AllOf(testing::Gt(1e-5), testing::Lt(2e-2)))
            << name << ", width " << width << ", fused: " << fuse;
      }
    }
  }
}

// A bf16 has 8 bits, and some ReLUs tip over. A wrong type anywhere would give noise.
TEST_F(MixedPrecision, AConvolutionalNetsGradientsAreCloseToThoseInFp32) {
  const Forward forward = forward_of({3, 4, 4}, [](Variable x, Tensor labels) {
    x = max_pool2d(relu(conv2d("stem", x, 16, {3, 1, 1})), {2, 2});
    x = relu(batch_norm("bn", conv2d("conv", x, 16, {3, 1, 1}, false)) + x);
    const Variable pixel = conv2d("small", x, 8, {3, 2, 1});
    x = linear("a", dropout(flatten(x), 0.1), 8) + global_average_pool(pixel);
    add_loss(linear("b", relu(linear("c", x, 9)), 3), labels);
  });
  const auto all_in = [&](Precision precision, bool fuse) {
    std::vector<float> all;
    for (const auto& [name, own] : gradients(precision, fuse, {3, 4, 4}, forward))
      all.insert(all.end(), own.begin(), own.end());
    return all;
  };
  const std::vector<float> exact = all_in(Precision::fp32, true);
  for (const bool fuse : {true, false}) {
    EXPECT_THAT(relative_error(all_in(Precision::bf16, fuse), exact),
                testing::AllOf(testing::Gt(1e-3), testing::Lt(0.1)))
        << "fused: " << fuse;
  }
}

// With no ReLU to tip over, each tensor has a bound of its own.
TEST_F(MixedPrecision, EachGradientOfReshapedConvolutionsIsCloseToThatInFp32) {
  const Forward forward = forward_of({3, 7, 8}, [](Variable x, Tensor labels) {
    const Window windows[]{{7, 2, 3}, {1, 1, 0}, {3, 2, 1}, {3, 1, 1}, {1, 2, 0}, {3, 1, 1}};
    for (const Window& window : windows)
      x = conv2d(std::to_string(&window - windows), x, 16, window, /*has_bias=*/false);
    add_loss(linear("head", flatten(x), 3), labels);
  });
  const Gradients exact = gradients(Precision::fp32, false, {3, 7, 8}, forward);
  for (const auto& [name, mixed] : gradients(Precision::bf16, true, {3, 7, 8}, forward))
    EXPECT_LT(relative_error(mixed, exact.at(name)), 2e-2) << name;
}

TEST_F(MixedPrecision, LeavesNoGeluOfItsOwnAndFewSumsOrCasts) {
  const auto layers = [](Variable x, Tensor labels) {
    x = prepend_token("token", patch_embedding("patches", x, 8, 2), {});
    for (const std::string block : {"1.", "2."})
      x = x + linear(block + "fc2", gelu(linear(block + "fc1", layer_norm(block + "norm", x), 10)),
                     x.cols());
    add_loss(first_token(x), labels);
  };
  const auto backend = make_gpu_backend(0, Precision::bf16, /*fuse=*/true);
  const Model model(*backend, forward_of({1, 4, 4}, layers), 2);
  std::multiset<std::string> names;
  for (const Op& op : model.training_list().ops) names.insert(name_of(op));
  for (const char* name : {"Activation<Gelu>", "ActivationBackward<Gelu>"})
    EXPECT_EQ(names.count(name), 0) << name;
  EXPECT_EQ(names.count("Add"), 1) << "of the gradients of the first block's input";
  EXPECT_EQ(names.count("Cast"), 1) << "of a gradient that leaves the fp32 stream";
}

// A transformer's residual stream stays in fp32, and so does a first layer's result.
TEST_F(MixedPrecision, BuffersAreSmaller) {
  EXPECT_LT(share_of_memory("resnet18", {3, 32, 32}), 0.7);
  EXPECT_LT(share_of_memory("deit_tiny_patch16_224", {3, 64, 64}), 0.7);
}

}  // namespace
}  // namespace ddp
