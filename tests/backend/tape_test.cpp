// The tape, the buffer pool and each backend's rewrite, on models that nobody would write.
#include "support/backend_test.h"

namespace ddp {
namespace {

// Layers in any order, each on any earlier tensor. Names come from shapes, so weights get tied.
class RandomGraph {
 public:
  RandomGraph(int seed, bool convolves) : random_(seed), convolves_(convolves) {}

  void record(Variable images, Tensor labels) {
    made_ = {dense(pick(3) == 0 ? flatten(images) : images)};
    for (int left = 3 + pick(9); left > 0; --left)
      made_.push_back(layer(pick(4) > 0 ? made_.back() : any()));
    add_loss(pick(2) == 0 ? made_.back() : dense(made_.back()), labels);
    for (int left = pick(3); left > 0; --left) add_loss(any(), labels, {.smoothing = 0.1F}, 0.5F);
  }

 private:
  int pick(size_t count) { return static_cast<int>(random_() % count); }
  Variable any() { return made_[pick(made_.size())]; }

  // Tuned forms want 16 channels, and leave 6 to the plain ones.
  int width() { return pick(3) == 0 ? 6 : 16; }
  std::string name(const char* kind, Variable x, int out = 0) {
    return fmt::format("{}{}.{}.{}", kind, pick(2), x.cols(), out);
  }

  Variable dense(Variable x) {
    const int out = width();
    return linear(name("linear", x, out), x, out);
  }

  // Its weight has three or five dimensions, and may be computed. So may its bias.
  Variable odd_linear(Variable x) {
    using Shape = std::vector<int64_t>;
    const Shape shape = pick(2) == 0 ? Shape{2, 3, x.cols()} : Shape{1, 2, 1, 3, x.cols()};
    Variable weight = x.tape->parameter(
        {name("odd", x, static_cast<int>(shape.size())), shape, Init::for_fan_in(x.cols())});
    Variable bias = x.tape->parameter({"bias", {6}});
    if (pick(2) == 0) weight = gelu(weight) + weight;
    if (pick(2) == 0) bias = linear("of_bias", bias, 6);
    return linear(x, weight, bias);
  }

  Variable plus_another(Variable x) {
    for (int tries = 0; tries < 9; ++tries) {
      const Variable other = any();
      if (other.rank == x.rank && std::ranges::equal(other.shape, x.shape))
        return pick(2) == 0 ? x + other : other + x;
    }
    return x + x;
  }

  Variable on_images(Variable x) {
    const int kind = pick(8);
    if (kind == 0) return flatten(x);
    if (kind == 1) return global_average_pool(x);
    if (kind < 5 || !convolves_)
      return max_pool2d(x, x.width() > 1 && pick(2) == 0 ? Window{2, 2, 0} : Window{3, 2, 1});
    const int out = width();
    const bool has_bias = pick(2) == 0;
    const Window window{3, 1 + pick(2), 1};
    return conv2d(name("conv", x, out), x, out, window, has_bias);
  }

  Variable layer(Variable x) {
    const int kind = pick(x.rank == 4 ? 16 : 12);
    if (kind < 3) return relu(x);
    if (kind < 5) return plus_another(x);
    if (kind < 7) return x.area() > 1 ? batch_norm(name("bn", x), x) : dense(x);
    if (kind == 7) return dense(x);
    if (kind == 8) return odd_linear(x);
    if (kind == 9) return gelu(x);
    if (kind == 10) return layer_norm(name("ln", x), x);
    if (kind == 11) return dropout(x, 0.25);
    return on_images(x);
  }

  std::mt19937 random_;
  bool convolves_;
  std::vector<Variable> made_;
};

FOR_EVERY_BACKEND(Tapes);

TEST_P(Tapes, OfRandomGraphsGiveTheRightGradients) {
  need_convolutions();
  const char* wanted = std::getenv("GRAPHS");
  const int usual = backend_->device() == "cpu" ? 250 : 60;  // the emulator is slow
  const int graphs = wanted != nullptr ? std::stoi(wanted) : usual;
  for (int seed = 0; seed < graphs; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    expect_right_gradients({seed % 2 == 0 ? 1 : 3, 4, 4}, [&](Variable images, Tensor labels) {
      RandomGraph(seed, /*convolves=*/!IsSkipped()).record(images, labels);
    });
  }
}

TEST_P(Tapes, PassThroughFrozenLayersAndStopBeforeTheFirstOnes) {
  need_convolutions();
  if (IsSkipped()) return;
  for (const std::string frozen :
       {"first", "bn", "middle", "middle.bias", "small", "dense", "head", "head.weight"}) {
    SCOPED_TRACE(frozen);
    expect_right_gradients({3, 3, 3}, [&](Variable x, Tensor labels) {
      x.tape->is_frozen = [=](const std::string& name) { return name.starts_with(frozen); };
      x = relu(batch_norm("bn", conv2d("first", x, 16, {3, 1, 1})));
      x = conv2d("small", conv2d("middle", x, 16, {3, 1, 1}), 16, {3, 1, 0}, /*has_bias=*/false);
      add_loss(linear("head", relu(linear("dense", flatten(x), 9)), 3), labels);
    });
  }
}

// Threads gather a copy each of such an input. None may stand in for another tensor, or batch.
TEST_P(Tapes, EveryThreadSeesTheMicroBatchThatWasGatheredLast) {
  const ImageShape image{1, 28, 28};
  expect_plain_results(784, [&](Fixture& fixture) -> Results {
    Model model(fixture.backend,
                forward_of(image,
                           [](Variable x, Tensor labels) {
                             x = flatten(x);
                             add_loss(linear("a", x, 24), labels);
                             add_loss(linear("b", gelu(x), 24), labels);
                           }),
                70);
    model.load_state_dict(model.random_state_dict(0));
    for (const int size : {64, 70, 2}) {
      MicroBatch batch = fixture.batch(size, image, 24);
      batch.is_first = size == 64;
      model.backpropagate(batch);
    }
    return {{"gradients", fixture.get(model.gradients_and_loss().data(), model.layout().size())}};
  });
}

}  // namespace
}  // namespace ddp
