// The kernels that only a GPU has for transformers, against their plain forms on the same inputs.
#include "app/ops/binary.h"
#include "app/tasks/classification.h"
#include "engine/ops/gpu.h"
#include "support/bf16_check.h"

namespace ddp {
namespace {

class TransformerKernels : public testing::Test {
 protected:
  void SetUp() override {
    const std::string problem = inspect_gpus(0, 1).problem;
    if (!problem.empty()) GTEST_SKIP() << problem;
    gpu_ = backends_under_test().front().make_in_bf16();
    if (!gpu_) GTEST_SKIP() << "bf16 needs compute capability 8.0";
  }

  struct HeadShape {
    int count, tokens, heads, size;
  };

  // Its tensors are in bf16, in the host's memory.
  static std::pair<Attention, AttentionBackward> fused_attention(Fixture& host, HeadShape shape,
                                                                 const AttentionMask& mask,
                                                                 float bound) {
    const auto [count, tokens, heads, size] = shape;
    const int cols = heads * size;
    const int padded = FusedAttention::padded(tokens);
    const auto narrow = [&host, shape](int width, float within) {
      const Tensor wide = host.tensor({shape.count, shape.tokens, width}, within);
      const Tensor rounded = host.like(wide, 0).with_type(Tensor::bf16);
      for (int i = 0; i < wide.size(); ++i) rounded.set(0, i, wide.at(0, i));
      return rounded;
    };
    const Tensor x = narrow(3 * cols, bound);
    const Tensor dx = narrow(3 * cols, 1);
    FusedAttention fused;
    fused.log_sums = host.tensor({count, 1, heads, padded});
    if (mask.dropout != 0)
      fused.dropped = host.tensor({count, heads, padded, padded / 32}).with_type(Tensor::i32);
    const Attention forward{.heads = heads,
                            .mask = mask,
                            .x = {x, x, x, cols},
                            .scores = {},
                            .y = narrow(cols, 1),
                            .fused = fused};
    return {forward,
            {.heads = heads,
             .mask = mask,
             .x = forward.x,
             .scores = {},
             .gradient = {},
             .dy = narrow(cols, 1),
             .dx = {dx, dx, dx, cols},
             .fused = fused,
             .y = forward.y,
             .partial_dq = host.tensor({count, heads, padded, size})}};
  }

  // A small binary student.
  static Forward student() {
    ModelDescription model{.input = {1, 4, 4}, .model = "vit", .classes = 3};
    model.model_type = "extra-res";
    model.hidden_size = 32;
    model.num_layers = 2;
    model.num_attention_heads = 1;
    model.patch_size = 2;
    const auto task = std::make_shared<Classification>(model, Recipe{.drop_path = 0.4});
    return [task](Tape& tape) { return task->forward(tape); };
  }

  static std::vector<float> gradients_of(Backend& backend, const Forward& forward) {
    Model model(backend, forward, 3);
    model.load_state_dict(model.random_state_dict(/*seed=*/1));
    Fixture fixture(backend);
    const size_t floats = model.layout().size();
    // No parameter stays at 0 or 1, where mistakes would cancel.
    std::vector<float> weights = fixture.get(model.weights(), floats);
    std::mt19937 random(5);
    for (const auto& parameter : model.layout().parameters()) {
      const Tensor own = parameter.at(&weights[parameter.offset]);
      for (int c = 0; own.rows() == 1 && c < own.cols(); ++c)
        own[0][c] += static_cast<float>(random() % 1000) / 5000 + (own.cols() == 1 ? 0.2F : -0.1F);
    }
    backend.upload(model.weights(), weights.data(), floats * sizeof(float));
    model.refresh_bf16_copies();
    model.backpropagate(fixture.batch(3, {1, 4, 4}, 3));
    return fixture.get(model.gradients_and_loss().data(), floats);
  }

  std::unique_ptr<Backend> gpu_;
};

// Between them, the shapes take each size of backward's passes, and several passes.
TEST_F(TransformerKernels, FusedAttentionWithEveryMask) {
  for (const HeadShape shape : {HeadShape{3, 17, 2, 64},
                                {1, 1, 1, 32},
                                {1, 97, 1, 64},
                                {2, 140, 1, 32},
                                {1, 275, 1, 64},
                                {1, 33, 1, 128},
                                {1, 131, 1, 128},
                                {0, 4, 1, 64}}) {
    for (const auto& [is_causal, is_bert] :
         {std::pair(false, false), {false, true}, {true, shape.size == 64}}) {
      SCOPED_TRACE(fmt::format("{} tokens of {}, causal: {}, padded and dropped: {}", shape.tokens,
                               shape.size, is_causal, is_bert));
      PlainInBf16 checked(*gpu_, shape.tokens);
      Fixture host(checked);
      AttentionMask mask{.is_causal = is_causal};
      if (is_bert) {
        const std::vector<int32_t> lengths{std::max(shape.tokens - 5, 1), 2, shape.tokens};
        mask.lengths = {host.put(lengths), {shape.count, 1}, Tensor::i32};
        mask.dropout = 0.25F;
        mask.first_unit = 11;
      }
      const auto [forward, backward] = fused_attention(host, shape, mask, /*bound=*/2);
      checked.run(forward);
      checked.run(backward);
    }
  }
}

TEST_F(TransformerKernels, FusedAttentionOnPackedRows) {
  for (const int size : {32, 64, 128}) {
    PlainInBf16 checked(*gpu_, 150);
    Fixture host(checked);
    const AttentionMask mask{.lengths = {host.put<int32_t>({131, 3, 70}), {3, 1}, Tensor::i32},
                             .dropout = 0.25F,
                             .is_causal = size == 32,
                             .offsets = {host.put<int32_t>({0, 131, 134}), {3, 1}, Tensor::i32},
                             .longest = 150};
    auto [forward, backward] = fused_attention(host, {3, 150, 1, size}, mask, /*bound=*/2);
    for (Op op : Ops{forward, backward}) {
      for (const Signature::Argument& argument : op.signature()) {
        Tensor& tensor = *argument.tensor;
        // Six rows are surplus.
        if (tensor.rank == 3)
          tensor =
              Tensor(tensor.data, {210, 1, tensor.cols()}, tensor.type).with_stride(tensor.stride);
      }
      checked.run(op);
    }
  }
}

// The running softmax has to raise its shift on the way.
TEST_F(TransformerKernels, FusedAttentionWithScoresThatOverflowAPower) {
  PlainInBf16 checked(*gpu_, 100);
  Fixture host(checked);
  checked.run(fused_attention(host, {1, 100, 1, 64}, {}, /*bound=*/12).first);
}

TEST_F(TransformerKernels, TheStudentsFusedAttention) {
  for (const HeadShape shape : {HeadShape{2, 21, 2, 32}, {1, 150, 1, 64}, {1, 70, 1, 128}}) {
    SCOPED_TRACE(shape.size);
    PlainInBf16 checked(*gpu_, shape.tokens * shape.tokens * shape.size);
    Fixture host(checked);
    auto [forward, backward] = fused_attention(host, shape, {}, /*bound=*/2);
    const Tensor clip = host.holding({1}, {2.0F / static_cast<float>(shape.tokens)});
    backward.y = host.like(forward.y.with_type(Tensor::f32)).with_type(Tensor::bf16);
    checked.run(BinaryAttention{forward, clip, backward.y});
    checked.run(BinaryAttentionBackward{backward,
                                        clip,
                                        host.tensor({shape.count, 1, shape.heads, shape.tokens}),
                                        {host.like(clip)}});
  }
}

TEST_F(TransformerKernels, EachOfTheStudentsInBf16) {
  PlainInBf16 checked(*gpu_, /*terms=*/256);
  EXPECT_GT(std::ranges::max(gradients_of(checked, student())), 0);
}

TEST_F(TransformerKernels, TheStudentsChainsGiveTheGradientsOfItsLayers) {
  const Forward forward = student();
  const std::vector<float> plain =
      gradients_of(*make_gpu_backend(0, Precision::fp32, /*fuse=*/false), forward);
  const std::vector<float> chained =
      gradients_of(*make_gpu_backend(0, Precision::fp32, /*fuse=*/true), forward);
  EXPECT_LE(largest_difference(chained, plain), 2e-5 * std::ranges::max(plain));
}

TEST_F(TransformerKernels, TheUpdateAndEachLoadRefreshTheBf16Weights) {
  const auto layers = [](Variable x, Tensor labels) {
    add_loss(linear("a", flatten(x), 3), labels);
  };
  Fixture fixture(*gpu_);
  const MicroBatch batch = fixture.batch(4, {1, 2, 2}, 3);
  const auto gradients_from = [&](Model& model) {
    model.backpropagate(batch);
    return fixture.get(model.gradients_and_loss().data(), model.layout().size());
  };
  Model stepped(*gpu_, forward_of({1, 2, 2}, layers), 4);
  stepped.load_state_dict(stepped.random_state_dict(/*seed=*/1));
  const std::vector<float> before = gradients_from(stepped);
  const Optimizer sgd(*gpu_, stepped, {});
  for (const Op& op : step_with_update(*gpu_, stepped, sgd).ops) gpu_->replay(op, batch);

  Model loaded(*gpu_, forward_of({1, 2, 2}, layers), 4);
  loaded.load_state_dict(stepped.state_dict());
  EXPECT_EQ(gradients_from(stepped), gradients_from(loaded));
  EXPECT_NE(gradients_from(stepped), before);
}

}  // namespace
}  // namespace ddp
