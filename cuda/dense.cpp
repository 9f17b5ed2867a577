#include "cuda/dense.h"

#include <algorithm>

#include "cuda/head.h"

namespace ddp::cuda {
namespace {

using dense::Index;

// Beyond these, cuBLAS was faster on an H100, or the kernel has not been measured. Each sample
// reads all the later layers' weights.
constexpr int kMostDenseInputs = 3072;
constexpr double kMostFirstWeights = 850'000;
constexpr double kMostLaterWeights = 300'000;

constexpr int kEvaluationLogits = 1 << 21;  // at once

// Reads a list from its start.
class Cursor {
 public:
  explicit Cursor(const Ops& ops) : ops_(ops) {}

  // The next operation, if it is of that type.
  template <class Own>
  const Own* take() {
    const Own* op = is_at_end() ? nullptr : next_->get_if<Own>();
    if (op != nullptr) ++next_;
    return op;
  }
  bool is_at_end() const { return next_ == ops_.end(); }
  Ops taken() const { return {ops_.begin(), next_}; }

 private:
  const Ops& ops_;
  Ops::const_iterator next_ = ops_.begin();
};

// From the data set to the loss.
struct DenseForward {
  DenseModel model;
  Gather gather;
  Loss loss;
};

// Whether the parameter comes next in that flat array, as one that is frozen or shared does not.
bool follows(const Tensor& parameter, const Storage& before) {
  return parameter && Storage::of(parameter).array == before.array &&
         Storage::of(parameter).offset == before.end && Storage::of(parameter).end != 0;
}

bool is_served(const Gather& gather) {
  const auto [channels, height, width] = gather.image;
  return gather.x.rank == 2 && !gather.augment.crop && !gather.augment.flip &&
         !gather.is_reversed && Index(channels) <= dense::kMostChannels &&
         height * width % 4 == 0 && gather.x.cols() <= kMostDenseInputs;
}

std::optional<DenseForward> take_forward(Cursor& cursor) {
  const auto* gather = cursor.take<Gather>();
  if (gather == nullptr || !is_served(*gather)) return std::nullopt;

  DenseModel model{};
  model.stack.channel_size = gather->image.height * gather->image.width;
  Tensor x = gather->x;
  Storage before;
  for (bool is_last = false; !is_last;) {
    const auto* layer = cursor.take<Linear>();
    const Index l = model.stack.depth++;
    if (layer == nullptr || l == dense::kMostLayers) return std::nullopt;
    const Storage& weight = Storage::of(layer->weight);
    if (l == 0) before.array = weight.array;
    const bool is_next = layer->x.data == x.data && !Storage::of(x).is_output &&
                         follows(layer->weight, before) && follows(layer->bias, weight);
    if (!is_next || !layer->epilogue.is_at_most_relu() ||
        Index(layer->y.cols()) > dense::kMostWidth)
      return std::nullopt;
    before = Storage::of(layer->bias);
    model.weights[l] = layer->weight;
    model.biases[l] = layer->bias;
    dense::Layer& sizes = model.stack.layers[l];
    sizes.inputs = x.cols();
    sizes.outputs = layer->y.cols();
    sizes.stride = layer->weight.stride;
    sizes.weight = weight.offset;
    sizes.bias = before.offset;
    x = layer->y;
    is_last = layer->epilogue.is_empty();
  }

  const auto* loss = cursor.take<Loss>();
  if (loss == nullptr || loss->logits.data != x.data || loss->labels.data != gather->labels.data ||
      loss->sample_weights || model.multiply_adds(1) > kMostLaterWeights ||
      model.multiply_adds() - model.multiply_adds(1) > kMostFirstWeights) {
    return std::nullopt;
  }
  return DenseForward{model, *gather, *loss};
}

// Whether each layer has its backward, and there is no other gradient to apply.
bool take_backward(Cursor& cursor, const DenseModel& model) {
  for (Index l = model.stack.depth; l-- > 0;) {
    const auto* layer = cursor.take<LinearBackward>();
    if (layer == nullptr || layer->weight.data != model.weights[l].data || !layer->dbias)
      return false;
  }
  return true;
}

Ops without_heads(const Ops& ops) {
  Ops plain;
  for (const Op& op : ops) {
    if (const Head* head = op.get_if<Head>()) {
      plain.insert(plain.end(), {head->forward, head->loss, head->backward});
    } else {
      plain.push_back(op);
    }
  }
  return plain;
}

void cut_into_tiles(dense::Stack& stack, dense::TileSize size) {
  stack.tiles = 0;
  for (Index l = 0; l < stack.depth; ++l) {
    dense::Layer& layer = stack.layers[l];
    layer.slices = dense::ceil_div(layer.inputs + 1, size.cols);
    layer.tiles = layer.slices * dense::ceil_div(layer.outputs, size.rows);
    layer.padded = dense::ceil_div(layer.outputs, 32) * 32;
    stack.tiles += layer.tiles;
  }
}

// The job's own rate could be zero, and with a small epsilon Adam magnifies rounding.
Proof proof_of(DenseStep fused, const Ops& layers) {
  fused.advance.schedule = {.lr = Proof::kRate};
  fused.update.rule.eps = 1e-3F;
  Proof proof;
  proof.classes = fused.classes();
  for (int step = 0; step < Proof::kSteps; ++step) {
    proof.plain.insert(proof.plain.end(), layers.begin(), layers.end());
    proof.plain.insert(proof.plain.end(), {fused.update, fused.advance});
  }
  if (fused.leaves_gradients) {
    proof.tuned.assign(Proof::kSteps, fused);
    proof.tuned.emplace_back(DenseUpdate{fused.stack, fused.update, fused.advance});
  } else {
    fused.steps = Proof::kSteps;
    proof.tuned = {fused};
  }
  return proof;
}

dense::TrainingJob training_job(const dense::Stack& stack, const Tensor& weights,
                                const Update& update, const Advance& advance) {
  dense::TrainingJob job{};
  static_cast<dense::Job&>(job) = {
      stack, advance.batch, weights[0], {update.first_moment[0], update.second_moment[0]}};
  job.rule = update.rule;
  job.one_minus_beta[0] = static_cast<float>(1 - update.rule.beta1);
  job.one_minus_beta[1] = static_cast<float>(1 - update.rule.beta2);
  job.exempt = update.exempt.as<uint8_t>();
  job.advance = advance;
  return job;
}

}  // namespace

// Takes small tiles if each can have a block. There may be a block for each multiprocessor.
void DenseFusion::plan(dense::Stack& stack, int batch) {
  const Index most_blocks = std::min<Index>(multiprocessors_, dense::kMostBlocks);
  cut_into_tiles(stack, dense::kSmallTile);
  stack.has_small_tiles = stack.tiles <= most_blocks;
  if (!stack.has_small_tiles) cut_into_tiles(stack, dense::kLargeTile);
  stack.blocks = std::min(most_blocks, stack.tiles + batch);

  const auto workspace = [&](size_t bytes) {
    return workspaces_.emplace_back(memory_.allocate(bytes)).get();
  };
  const auto rows = [&](Index cols) {
    return static_cast<float*>(workspace(sizeof(float) * std::max(batch, Proof::kBatch) * cols));
  };
  stack.exchange = static_cast<dense::Exchange*>(workspace(sizeof(dense::Exchange)));
  stack.partials = rows(stack.layers[0].slices * stack.layers[0].padded);
  for (Index l = 0; l < stack.depth; ++l) {
    stack.layers[l].y = rows(stack.layers[l].padded);
    stack.layers[l].dz = rows(stack.layers[l].padded);
  }
}

std::optional<Proof> DenseFusion::fuse_step(OpList& step) {
  const Ops plain = without_heads(step.ops);
  Cursor cursor(plain);
  std::optional<DenseForward> forward = take_forward(cursor);
  if (!forward || Index(forward->gather.x.count()) > dense::kMostSamples ||
      !take_backward(cursor, forward->model))
    return std::nullopt;
  const Ops layers = cursor.taken();
  Ops collectives;
  while (const auto* collective = cursor.take<Collective>()) collectives.emplace_back(*collective);
  const auto* update = cursor.take<Update>();
  const auto* advance = cursor.take<Advance>();
  if (update == nullptr || update->average || advance == nullptr || !cursor.is_at_end())
    return std::nullopt;

  auto& [model, gather, loss] = *forward;
  const size_t floats = Storage::of(model.biases[model.stack.depth - 1]).end;
  const bool is_plain_loss = loss.criterion.kind == Criterion::cross_entropy && loss.weight == 1 &&
                             advance->loss.cols() == 1;
  if (!is_plain_loss || static_cast<size_t>(update->weights.size()) != floats) return std::nullopt;

  plan(model.stack, gather.x.count());
  const DenseStep fused{
      model,    gather.x.with_type(Tensor::u8),           loss.criterion.smoothing, *update,
      *advance, /*leaves_gradients=*/!collectives.empty()};
  step.ops = {fused};
  step.ops.insert(step.ops.end(), collectives.begin(), collectives.end());
  if (fused.leaves_gradients) step.ops.emplace_back(DenseUpdate{model.stack, *update, *advance});
  return proof_of(fused, layers);
}

std::optional<Proof> DenseFusion::fuse_evaluation(OpList& list) {
  Cursor cursor(list.ops);
  std::optional<DenseForward> forward = take_forward(cursor);
  const auto* top_k = cursor.take<TopK>();
  if (!forward || !cursor.is_at_end() || forward->loss.total) return std::nullopt;
  DenseEvaluation fused{forward->model, forward->loss, top_k != nullptr ? *top_k : TopK{}};
  if (top_k != nullptr && (top_k->logits.data != fused.loss.logits.data ||
                           top_k->labels.data != fused.loss.labels.data)) {
    return std::nullopt;
  }

  plan(fused.stack, dense::kMostSamples);
  list.most_samples = kEvaluationLogits / fused.loss.logits.stride;
  fused.loss.logits.shape[0] = fused.loss.labels.shape[0] = list.most_samples;
  Proof proof{list.ops, {fused}, fused.classes()};
  list.ops = proof.tuned;
  return proof;
}

void run_dense(const Stream& stream, const DenseStep& op) {
  dense::TrainingJob job = training_job(op.stack, op.weights[0], op.update, op.advance);
  job.on_label = 1 - op.smoothing;
  job.on_all = op.smoothing / op.classes();
  if (op.leaves_gradients) job.gradients = op.update.gradients[0];
  for (int64_t steps = op.steps; steps > 0; steps -= job.steps) {
    job.steps = std::min<int64_t>(steps, dense::kRates - 1);
    check(dense::try_training(job, stream.get()), "starting a kernel");
  }
}

void run_dense(const Stream& stream, const DenseUpdate& op) {
  dense::TrainingJob job = training_job(op.stack, op.update.weights, op.update, op.advance);
  job.gradients = op.update.gradients[0];
  check(dense::try_training(job, stream.get()), "starting a kernel");
}

void run_dense(const Stream& stream, const DenseEvaluation& op) {
  const dense::EvaluationJob job{{op.stack, op.loss.batch, op.weights[0][0]}, op.loss, op.top_k};
  check(dense::try_evaluation(job, stream.get()), "starting a kernel");
}

}  // namespace ddp::cuda
