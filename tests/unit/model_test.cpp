#include "engine/nn/model.h"

#include <future>
#include <set>

#include "app/job/engine_config.h"
#include "app/tasks/classification.h"
#include "app/tasks/images_of.h"
#include "engine/cpu/plain_backend.h"
#include "support/backend_test.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

void update(Backend& backend, const Optimizer& optimizer, StepState state) {
  OpList list;
  optimizer.record_update(list);
  for (const Op& op : list.ops) backend.replay(op, {.state = &state});
}

Forward dense_model(int features, const Ints& hidden, int classes) {
  const Classification task({.input = {1, 1, features},
                             .model = hidden.empty() ? "linear" : "mlp",
                             .hidden = hidden,
                             .classes = classes},
                            {});
  return [task](Tape& tape) { return task.forward(tape); };
}

TEST(Model, HasPyTorchsNamesAndFirstWeights) {
  PlainBackend backend;
  EXPECT_THAT(Model(backend, dense_model(784, {}, 10), 1).state_dict(),
              ElementsAre(Key("net.bias"), Key("net.weight")));
  const Model mlp(backend, dense_model(784, {256}, 10), 1);
  const Tensors tensors = on_host(mlp.layout().random_tensors(0));
  EXPECT_THAT(tensors, ElementsAre(Key("net.0.bias"), Key("net.0.weight"), Key("net.2.bias"),
                                   Key("net.2.weight")));
  EXPECT_NE(tensors, on_host(mlp.layout().random_tensors(1)));

  // Uniform within 1/28 of zero.
  const HostTensor& weight = tensors.at("net.0.weight");
  EXPECT_THAT(weight.shape, ElementsAre(256, 784));
  std::vector<double> quarters(4);
  for (const float w : weight.values) quarters.at(std::floor(w * 56 + 2)) += 1.0 / (256 * 784);
  EXPECT_THAT(quarters, testing::Each(testing::DoubleNear(0.25, 0.005)));
}

TEST(Model, RefusesWeightsOfAnotherModel) {
  PlainBackend backend;
  Model model(backend, dense_model(4, {}, 3), 1);
  const auto refusal_after = [&](const std::function<void(StateDict&)>& change) {
    StateDict tensors = model.state_dict();
    change(tensors);
    return refusal([&] { model.load_state_dict(tensors); });
  };
  EXPECT_THAT(refusal_after([](StateDict& t) { t.erase("net.bias"); }),
              HasSubstr("no tensor net.b"));
  EXPECT_THAT(refusal_after([](StateDict& t) { t["extra"]; }), HasSubstr("extra has no place"));
  EXPECT_THAT(refusal_after([](StateDict& t) {
                t["net.weight"].shape = {4, 3};
              }),
              HasSubstr("shape [4, 3] where the model's has [3, 4]"));
}

TEST(Model, TensorsLargerThanAPieceComeBackAsTheyWent) {
  PlainBackend backend;
  Model model(
      backend,
      Classification({.input = {1, 7, 7}, .model = "resnet18", .classes = 3}, {}).as_forward(), 1);
  Tensors numbered = on_host(model.state_dict());
  for (auto& [name, tensor] : numbered) std::iota(tensor.values.begin(), tensor.values.end(), 1);
  model.load_state_dict(lazily(numbered));
  const TensorFile file = decode_safetensors(encode_safetensors({model.state_dict(), {}}));
  EXPECT_TRUE(on_host(file.tensors) == numbered);
}

TEST(Optimizer, GoesOnFromItsStateDictBitForBit) {
  PlainBackend backend;
  Fixture fixture(backend);
  const MicroBatch batch = fixture.batch(4, {1, 1, 5}, 3);
  for (const UpdateRule& rule : {UpdateRule{.momentum = 0.9F}, {.kind = UpdateRule::adam}}) {
    Model model(backend, dense_model(5, {4}, 3), 4);
    const auto step_from = [&](const Tensors& weights, Optimizer& optimizer) {
      model.load_state_dict(lazily(weights));
      model.backpropagate(batch);
      update(backend, optimizer, *batch.state);
      return on_host(model.state_dict());
    };
    Optimizer unbroken(backend, model, rule);
    const Tensors weights = step_from(on_host(model.layout().random_tensors(0)), unbroken);
    Optimizer fresh(backend, model, rule);
    Optimizer loaded(backend, model, rule);
    loaded.load_state_dict(unbroken.state_dict(backend.downloader()));
    const Tensors expected = step_from(weights, unbroken);
    EXPECT_EQ(step_from(weights, loaded), expected);
    EXPECT_NE(step_from(weights, fresh), expected);
  }
}

TEST(Model, StoresParametersOfAnyRankApart) {
  PlainBackend backend;
  Model model(
      backend,
      [](Tape& tape) {
        for (std::vector<int64_t> shape; shape.size() < 6; shape.push_back(2 + std::ssize(shape))) {
          tape.parameter({std::to_string(shape.size()), shape});
        }
        return Tensor();
      },
      1);
  Tensors numbered = on_host(model.state_dict());
  for (auto& [name, tensor] : numbered)
    std::iota(tensor.values.begin(), tensor.values.end(), 1000 * std::stof(name));
  EXPECT_THAT(numbered.at("3").shape, ElementsAre(2, 3, 4));
  model.load_state_dict(lazily(numbered));
  EXPECT_TRUE(on_host(model.state_dict()) == numbered);
}

TEST(Model, ASecondLossTermLeavesTheOutputAndTheFirstScoreAlone) {
  PlainBackend backend;
  const auto evaluated = [&](bool has_second) {
    Variable output;
    const Forward layers = forward_of({1, 1, 4}, [&](Variable x, Tensor labels) {
      add_loss(output = linear("a", flatten(x), 3), labels);
      if (has_second) add_loss(linear("b", gelu(output), 3), labels);
    });
    Model model(
        backend, [&](Tape& tape) { return layers(tape), output; }, 9);
    model.load_state_dict(model.random_state_dict(0));
    Fixture fixture(backend);
    std::vector<Sums> scores(model.scores());
    MicroBatch batch = fixture.batch(9, {1, 1, 4}, 3);
    batch.scores = scores.data();
    const std::vector<float> logits = fixture.get(model.evaluate(batch));
    return std::tuple(logits, scores[0].first, scores[0].second);
  };
  EXPECT_EQ(evaluated(true), evaluated(false));
}

TEST(Model, AddsOnlyTensorsThatLieAlike) {
  ModelArrays arrays;
  Tape tape(arrays, 1, /*training=*/false);
  const Variable rows = tape.input({1, 32});
  EXPECT_THROW(rows + tape.input({1, 1, 1, 32}), Error);
  EXPECT_THROW(rows + tape.parameter({"for all samples", {1, 32}}), Error);
}

TEST(Model, ReusesDeadBuffers) {
  struct : PlainBackend {
    std::shared_ptr<void> allocate(size_t bytes) override {
      total += bytes;
      return PlainBackend::allocate(bytes);
    }
    size_t total = 0;
  } backend;
  // Backward needs each layer's input. The rest lives in two more buffers of that size.
  constexpr size_t kLayers = 9;
  constexpr size_t kBytes = sizeof(float) * 1000 * 16;
  const Model model(backend,
                    forward_of({16, 1, 1},
                               [](Variable x, Tensor labels) {
                                 for (size_t i = 0; i < kLayers; ++i)
                                   x = relu(linear("tied", x, 16));
                                 add_loss(x, labels);
                               }),
                    1000);
  EXPECT_EQ(backend.total / kBytes, kLayers + 2);
}

TEST(Optimizer, WithoutDecayAllLeavesBiasesAlone) {
  PlainBackend backend;
  Model model(backend, dense_model(70, {3}, 2), 1);
  const StepState state{.lr = 0.5F};
  for (const bool decay_all : {false, true}) {
    Tensors expected = on_host(model.random_state_dict(0));
    model.load_state_dict(lazily(expected));
    update(backend,
           Optimizer(backend, model, update_rule_of({.weight_decay = 1, .decay_all = decay_all})),
           state);
    for (auto& [name, tensor] : expected) {
      for (float& w : tensor.values) w *= decay_all || name.ends_with("weight") ? 0.5F : 1;
    }
    EXPECT_EQ(on_host(model.state_dict()), expected);
  }
}

TEST(Optimizer, RefusesTheStateOfAnother) {
  PlainBackend backend;
  const Model model(backend, dense_model(4, {}, 3), 1);
  Optimizer sgd(backend, model, {});
  Optimizer adam(backend, model, {.kind = UpdateRule::adam});
  EXPECT_THAT(refusal([&] { sgd.load_state_dict(adam.state_dict(backend.downloader())); }),
              HasSubstr("exp_avg.net.bias has no place"));
  EXPECT_THAT(refusal([&] { adam.load_state_dict(sgd.state_dict(backend.downloader())); }),
              HasSubstr("no exp_avg.*"));
}

TEST(Step, AllReducesOnceHoweverManyMicroBatchesItAccumulates) {
  struct : Communicator {
    std::string name() const override { return {}; }
    void start_all_reduce(float* /*gradients*/, size_t count) override { sums.push_back(count); }
    std::vector<size_t> sums;
  } communicator;
  World world({}, {}, nullptr);
  PlainBackend backend;
  Model model(backend, dense_model(6, {4}, 3), /*micro_batch_size=*/2);
  Optimizer optimizer(backend, model, {.max_norm = 1});
  const ImageLoader data(backend, images_of(toy_dataset(9, 2, 3, 3, 0), {}));
  const auto sums_of = [&]<class Kind>(std::in_place_type_t<Kind>, auto... more) {
    StepState state;
    Step::Observer nobody;
    Step({world, backend, model}, std::make_unique<Kind>(model, communicator, optimizer, more...),
         {.state = &state, .largest_batch = 7})
        .run(data.samples(), /*global_batch_size=*/7, nobody);
    EXPECT_EQ(state.step, 1);
    return std::exchange(communicator.sums, {});
  };
  // Each tensor takes 64 floats, and the loss one.
  EXPECT_THAT(sums_of(std::in_place_type<PlainReducer>), ElementsAre(257));
  EXPECT_THAT(sums_of(std::in_place_type<OverlappingReducer>, 130), ElementsAre(257));
  EXPECT_THAT(sums_of(std::in_place_type<OverlappingReducer>, 129), ElementsAre(129, 128));
  EXPECT_THAT(sums_of(std::in_place_type<UnsyncedReducer>), ElementsAre(1));
}

TEST(Step, BackgroundAllReducesRunMeanwhileInOrderAndPassOnAFailure) {
  struct Gated : Communicator {
    std::string name() const override { return {}; }
    void start_all_reduce(float* gradients, size_t count) override {
      gate.wait();
      if (count == 0) throw failure("lost");
      *gradients = *gradients * 10 + static_cast<float>(count);
    }
    std::future<void> gate;
  };
  std::promise<void> gate;
  auto inner = std::make_unique<Gated>();
  inner->gate = gate.get_future();
  World world({}, {}, nullptr);
  const auto sums = in_background(world, std::move(inner));
  float digits = 0;
  for (const size_t count : {1, 2, 3}) sums->start_all_reduce(&digits, count);
  gate.set_value();
  sums->finish_all_reduces();
  EXPECT_EQ(digits, 123);
  sums->start_all_reduce(&digits, 0);
  EXPECT_THROW(sums->finish_all_reduces(), Error);
}

TEST(Loader, NormalisesEachChannelByItsOwnMeanAndStd) {
  PlainBackend backend;
  const ImageLoader data(backend,
                         images_of(toy_cifar(1, 0), {.mean = {1, 2, 3}, .std = {1, 4, 2}}));
  using testing::FieldsAre;
  EXPECT_THAT(std::vector(data.samples().affine, data.samples().affine + 3),
              ElementsAre(FieldsAre(1.0F / 255, -1), FieldsAre(0.25F / 255, -0.5F),
                          FieldsAre(0.5F / 255, -1.5F)));
}

TEST(Augment, ShiftsByUpToFourOverBlackAndFlips) {
  // Each pixel is its own number, from 1.
  std::vector<uint8_t> pixels(9 * 9);
  std::iota(pixels.begin(), pixels.end(), 1);
  const int32_t sample = 0;
  const Affine affine{1, -100};
  std::set<std::pair<int, bool>> seen;
  for (StepState state; state.step < 3000; ++state.step) {
    std::array<float, 81> x{};
    int32_t label = 0;
    PlainBackend().run(Gather{{{pixels.data(), &sample, &sample, &sample, 1, 81, &affine}, &state},
                              {1, 9, 9},
                              {.crop = true, .flip = true},
                              {x.data(), {1, 9, 9, 1}},
                              {&label, {1, 1}, Tensor::i32}});
    const auto at = [&](int row, int col) { return static_cast<int>(x.at(9 * row + col)) + 99; };
    const int centre = at(4, 4);
    const bool flipped = centre % 9 == 8 ? at(4, 5) == centre - 1 : at(4, 3) == centre + 1;
    seen.emplace(centre, flipped);
    const int row = centre / 9 - 4;
    const int col = centre % 9 + (flipped ? 4 : -4);
    ASSERT_EQ(at(0, 0), row < 0 || col < 0 || col > 8 ? -1 : 9 * row + col);
  }
  EXPECT_EQ(seen.size(), 2 * 9 * 9);
}

TEST(Model, ResNetsConvolutionsStartAsTorchvisionsDo) {
  ModelArrays arrays;
  Tape tape(arrays, 1, /*training=*/false);
  conv2d("conv", tape.input({1, 1, 1, 32}), 64, {3, 1, 1}, /*has_bias=*/false);
  const std::vector<float> values = arrays.layout.random_tensors(0).at("conv.weight").values();
  const auto within = [&](double stds) {
    const auto near = [&](float w) { return std::abs(w) < stds * std::sqrt(2.0 / (64 * 9)); };
    return static_cast<double>(std::ranges::count_if(values, near)) / values.size();
  };
  EXPECT_NEAR(within(1), 0.683, 0.012);
  EXPECT_NEAR(within(2), 0.954, 0.006);
}

TEST(Schedule, WarmsUpAndThenDecays) {
  const auto rates = [](Schedule::Kind kind, int64_t warmup_steps) {
    std::vector<float> all(6);
    for (int step = 0; step < 6; ++step) all[step] = Schedule{kind, 8, 2, warmup_steps, 5}.at(step);
    return all;
  };
  EXPECT_THAT(rates(Schedule::constant, 2), ElementsAre(4, 8, 8, 8, 8, 8));
  EXPECT_THAT(rates(Schedule::linear, 2), ElementsAre(4, 8, 8, 6, 4, 2));
  EXPECT_THAT(rates(Schedule::cosine, 2), ElementsAre(4, 8, 8, 6.5, 3.5, 2));
  EXPECT_THAT(rates(Schedule::cosine, 5), ElementsAre(1.6F, 3.2F, 4.8F, 6.4F, 8, 2));
}

TEST(Dropout, DropsItsPartAndAnotherForEachSeedStepSampleAndLayer) {
  constexpr int kUnits = 10000;
  const auto dropped = [](uint64_t seed, int64_t step, int32_t sample, int first_unit) {
    StepState state{.step = step};
    std::vector<float> mask(kUnits, 1);
    const Tensor ones = matrix_at(mask.data(), 1, kUnits, kUnits);
    PlainBackend().run(
        Dropout{{{{.order = &sample}, &state}, 0.25F, seed, first_unit}, ones, ones});
    EXPECT_THAT(mask, testing::Each(testing::AnyOf(0, 1 / 0.75F)));
    std::vector<bool> units(kUnits);
    for (int i = 0; i < kUnits; ++i) units[i] = mask[i] == 0;
    return units;
  };
  const std::vector<bool> first = dropped(0, 0, 0, 0);
  EXPECT_NEAR(std::count(first.begin(), first.end(), true), kUnits / 4.0, 175);  // four stds
  for (const auto& other :
       {dropped(1, 0, 0, 0), dropped(0, 1, 0, 0), dropped(0, 0, 1, 0), dropped(0, 0, 0, kUnits)}) {
    int both = 0;
    for (int i = 0; i < kUnits; ++i) both += first[i] && other[i] ? 1 : 0;
    EXPECT_NEAR(both, kUnits / 16.0, 100);
  }
}

}  // namespace
}  // namespace ddp
