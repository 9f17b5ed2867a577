// The kernels that only a GPU has for convolutional networks, against the plain loops.
#include "cuda/norm_fusion.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

using testing::IsSupersetOf;

std::set<std::string> operations_of(Backend& backend, ImageShape image,
                                    const std::function<void(Variable, Tensor)>& layers) {
  const Model model(backend, forward_of(image, layers), 5);
  std::set<std::string> names;
  for (const Op& op : model.training_list().ops) names.insert(name_of(op));
  return names;
}

Variable normed_conv(const std::string& name, Variable x, int channels, Window window) {
  return batch_norm(name + ".norm", conv2d(name, x, channels, window, /*has_bias=*/false));
}

void classify(Variable x, Tensor labels) { add_loss(linear("head", flatten(x), 3), labels); }

FOR_EVERY_BACKEND(ImageKernels);

// Odd sizes leave a row and a column out of the pool. The last image takes several bands.
TEST_P(ImageKernels, ConvolutionsOfFewChannels) {
  const auto layers = [](Variable x, Tensor labels) {
    x = max_pool2d(relu(conv2d("first", x, 16, {3, 1, 1})), {2, 2});
    classify(max_pool2d(relu(conv2d("second", x, 32, {3, 1, 1})), {2, 2}), labels);
  };
  for (const ImageShape image : {ImageShape{1, 4, 4}, {3, 7, 11}, {1, 38, 70}}) {
    SCOPED_TRACE(image.height);
    const std::set<std::string> names = operations_of(*backend_, image, layers);
    EXPECT_THAT(names, IsSupersetOf({"DirectConv+Relu+MaxPool", "DirectConvBackward"}));
    EXPECT_FALSE(names.contains("Conv"));
    expect_right_gradients(image, layers);
  }
}

TEST_P(ImageKernels, AnUnfoldedStemWithItsPoolInTheNorm) {
  need_convolutions();
  if (IsSkipped()) return;
  for (const ImageShape image : {ImageShape{3, 9, 14}, {1, 1, 2}, {4, 12, 5}}) {
    for (const bool is_gathered : {true, false}) {
      SCOPED_TRACE(fmt::format("{} channels, gathered: {}", image.channels, is_gathered));
      const auto layers = [=](Variable x, Tensor labels) {
        x = normed_conv("stem", is_gathered ? x : x + x, 8, {7, 2, 3});
        classify(max_pool2d(relu(x), {3, 2, 1}), labels);
      };
      EXPECT_THAT(operations_of(*backend_, image, layers),
                  IsSupersetOf({is_gathered ? "GatherUnfolded" : "Gather", "Conv+Unfolded",
                                "FusedNorm+Relu+MaxPool", "FusedNormBackward+MaxPool+Relu"}));
      expect_right_gradients(image, layers);
    }
  }
}

// On the smaller images, the filters are spread into a matrix.
TEST_P(ImageKernels, BlocksWithBothKindsOfShortcut) {
  need_convolutions();
  if (IsSkipped()) return;
  const auto layers = [](Variable x, Tensor labels) {
    x = relu(normed_conv("stem", x, 8, {3, 1, 1}));
    x = relu(normed_conv("1.b", relu(normed_conv("1.a", x, 8, {1, 1, 0})), 8, {3, 1, 1}) + x);
    const Variable y =
        normed_conv("2.b", relu(normed_conv("2.a", x, 16, {3, 2, 1})), 16, {3, 1, 1});
    classify(relu(y + normed_conv("2.shortcut", x, 16, {1, 2, 0})), labels);
  };
  for (const ImageShape image : {ImageShape{2, 9, 7}, {2, 3, 4}, {2, 2, 2}}) {
    SCOPED_TRACE(image.height);
    EXPECT_THAT(operations_of(*backend_, image, layers),
                IsSupersetOf({"FusedNorm+Add+Relu", "FusedNorm+BatchNorm+Add+Relu", "Conv+Product",
                              "FusedNormBackward+Add+Relu", "JoinStreams"}));
    expect_right_gradients(image, layers);
  }
}

// Runs a norm with all that it can take in, on inputs that a bf16 holds exactly.
class NormWithNeighbours {
 public:
  NormWithNeighbours(Backend& backend, Tensor shape, bool is_pooled, bool training)
      : fixture_(backend), type_(shape.type), is_pooled_(is_pooled) {
    const auto array = [&] { return fixture_.tensor({shape.cols()}); };
    Tensor out = shape;
    for (int side = 1; is_pooled && side <= 2; ++side) out.shape[side] = (out.shape[side] + 1) / 2;
    norm_ = {
        {images(shape), array(), array(), fixture_.tensor({BatchNorm::kStatistics, shape.cols()})},
        array(),
        fixture_.holding({shape.cols()}, std::vector(shape.cols(), 0.5F)),
        fixture_.holding({1}, {7}),
        training,
        images(out),
        is_pooled ? Tensor() : images(shape),
        /*relu=*/true};
    backward_ = {norm_, images(out), {array()}, {array()}, images(shape)};
    backward_.training = training;
    other_dy_ = images(out);
  }

  void run_fused() {
    const int groups = is_pooled_ ? norm_.y.area() : (norm_.x.area() + 3) / 4;
    Tensor mask(nullptr, {norm_.x.count(), groups, norm_.x.cols() / 4}, Tensor::i32);
    mask.data = fixture_.allocate(mask.bytes());
    fixture_.backend.run(cuda::FusedNorm{norm_, is_pooled_, {}, mask});
    fixture_.backend.run(cuda::FusedNormBackward{backward_, is_pooled_, mask, other_dy_,
                                                 is_pooled_ ? Tensor() : backward_.dy});
  }

  void run_plain() {
    BatchNorm norm = norm_;
    BatchNormBackward backward = backward_;
    const Op sum = Add{backward.dy, other_dy_, backward.dy};
    backward.relu_y = is_pooled_ ? Tensor() : norm.y;
    Ops ops{norm, sum, backward};
    if (is_pooled_) {
      norm.relu = false;
      norm.y = backward.dy = images(norm.x);
      const MaxPool pool{{3, 2, 1}, norm.y, norm_.y, images(norm_.y), /*relu=*/true};
      ops = {norm, pool, sum, MaxPoolBackward{pool.window, pool.taps, backward_.dy, backward.dy},
             backward};
    }
    for (const Op& op : ops) fixture_.backend.run(op);
  }

  std::map<std::string, Tensor> results() const {
    return {{"y", norm_.y},
            {"dx", backward_.dx},
            {"dshortcut", is_pooled_ ? Tensor() : backward_.dy},
            {"dweight", backward_.dweight},
            {"dbias", backward_.dbias},
            {"mean", norm_.running_mean},
            {"var", norm_.running_var},
            {"batches", norm_.batches_tracked}};
  }

  std::vector<float> values_of(Tensor tensor) {
    if (!tensor) return {};
    std::vector<char> bytes = fixture_.get(tensor.as<char>(), tensor.bytes());
    tensor.data = bytes.data();
    std::vector<float> values(tensor.size());
    for (int i = 0; i < std::ssize(values); ++i) values[i] = tensor.at(0, i);
    return values;
  }

 private:
  // Multiples of 1/32, so that the sums of a few gradients need no rounding either.
  Tensor images(Tensor shape) {
    shape.type = type_;
    std::vector<char> bytes(shape.bytes());
    shape.data = bytes.data();
    for (int i = 0; i < shape.size(); ++i)
      shape.set(0, i, static_cast<float>(random_() % 63) / 32 - 31.0F / 32);
    shape.data = fixture_.put(bytes);
    return shape;
  }

  Fixture fixture_;
  std::mt19937 random_{2};
  Tensor::Type type_;
  bool is_pooled_;
  BatchNorm norm_{};
  BatchNormBackward backward_{};
  Tensor other_dy_;
};

// The shapes take several slices of channels, several blocks for one slice, and several turns.
TEST_P(ImageKernels, BatchNormInBothTypes) {
  PlainLike plain(*backend_);
  for (const Tensor shape : {Tensor(nullptr, {0, 2, 2, 8}), Tensor(nullptr, {3, 1, 1, 24}),
                             Tensor(nullptr, {2, 5, 3, 320}), Tensor(nullptr, {3, 23, 18, 64})}) {
    for (int variant = 0; variant < 8; ++variant) {
      const bool is_pooled = (variant & 1) != 0;
      const bool training = (variant & 2) != 0;
      const Tensor::Type type = (variant & 4) != 0 ? Tensor::bf16 : Tensor::f32;
      SCOPED_TRACE(fmt::format("{} channels, variant {}", shape.cols(), variant));
      NormWithNeighbours expected(plain, shape, is_pooled, training);
      NormWithNeighbours tested(*backend_, shape.with_type(type), is_pooled, training);
      expected.run_plain();
      tested.run_fused();
      for (const auto& [name, tensor] : tested.results()) {
        const std::vector<float> exact = expected.values_of(expected.results().at(name));
        const double largest = largest_difference(exact, std::vector<float>(exact.size()));
        EXPECT_LE(largest_difference(tested.values_of(tensor), exact),
                  fp32_tolerance(static_cast<int>(shape.rows()) + 16, largest) +
                      (tensor.type == Tensor::bf16 ? largest * 0x1p-8 : 0))
            << name;
      }
    }
  }
}

TEST_P(ImageKernels, BatchNormSeesASmallVarianceBesideALargeMean) {
  Fixture fixture(*backend_);
  std::vector<float> values(16 * 300);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i / 16 % 2 == 0 ? 9999 : 10001;
  const Tensor x = fixture.holding(Tensor(nullptr, {3, 10, 10, 16}), values);
  const auto array = [&] { return fixture.tensor({16}); };
  const BatchNorm norm{{x, array(), array(), fixture.tensor({BatchNorm::kStatistics, 16})},
                       array(),
                       array(),
                       fixture.tensor({1}),
                       /*training=*/true,
                       fixture.like(x)};
  backend_->run(cuda::FusedNorm{norm});
  EXPECT_THAT(fixture.get(norm.statistics[BatchNorm::kScale], 16),
              testing::Each(testing::FloatNear(1, 1e-5)));
}

}  // namespace
}  // namespace ddp
