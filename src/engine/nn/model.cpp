#include "engine/nn/model.h"

#include <algorithm>
#include <utility>

namespace ddp {

Forward evaluation_only(const Forward& forward) {
  return [=](Tape& tape) { return tape.training ? Tensor() : forward(tape); };
}

ModelSummary::ModelSummary(const Forward& forward) {
  Tape tape(arrays, /*micro_batch_size=*/1, /*training=*/false);
  forward(tape);
  OpList list = tape.finish();
  for (Op& op : list.ops) multiply_adds += op.signature().multiply_adds;
}

std::vector<ParameterLayout::Parameter> ModelSummary::parameters() const {
  std::vector<ParameterLayout::Parameter> all = arrays.layout.parameters();
  std::ranges::copy(arrays.frozen_layout.parameters(), std::back_inserter(all));
  std::ranges::sort(all, {}, &ParameterLayout::Parameter::number);
  return all;
}

bool ModelSummary::is_dense() const {
  const auto is_filter = [](const auto& parameter) { return parameter.shape.size() == 4; };
  return arrays.buffer_layout.size() == 0 && std::ranges::none_of(parameters(), is_filter);
}

Model::Model(Backend& backend, const Forward& forward, int micro_batch_size,
             std::optional<double> ema_decay)
    : backend_(backend), ema_decay_(ema_decay), micro_batch_size_(micro_batch_size) {
  arrays_.may_have_bf16_copies = true;
  Tape training(arrays_, micro_batch_size, /*training=*/true, &backend);
  forward(training);
  const int evaluation_batch = largest_evaluation_batch(forward);
  Tape evaluation(evaluated_, evaluation_batch, /*training=*/false, &backend);
  output_ = forward(evaluation);
  if (output_) Storage::of(output_).is_output = true;
  scores_ = evaluation.scores;
  training_ = training.finish();
  evaluation_ = evaluation.finish();
  evaluation_.most_samples = evaluation_batch;
  for (OpList* list : {&training_, &evaluation_}) {
    backend.rewrite(*list);
    pool_.assign(list->ops);
  }

  pool_.allocate(backend);
  arrays_.weights = backend.make<float>(layout().size() + 1);
  // The last block is for the loss.
  arrays_.gradients = backend.make<float>(layout().size() + kParameterBlock);
  const auto make = [&](const ParameterLayout& of) {
    return of.size() > 0 ? backend.make<float>(of.size()) : nullptr;
  };
  arrays_.buffers = make(arrays_.buffer_layout);
  arrays_.frozen = make(arrays_.frozen_layout);
  average_.frozen = arrays_.frozen;
  arrays_.constants = make(arrays_.constant_layout);
  average_.weights = make(average_.layout);
  average_.buffers = make(average_.buffer_layout);

  std::set<const std::shared_ptr<float>*> used_arrays;
  for (OpList* list : {&training_, &evaluation_}) {
    for (Op& op : list->ops) {
      for (const Signature::Argument& argument : op.signature())
        used_arrays.insert(Storage::of(*argument.tensor).array);
    }
  }
  for (const auto& [copy, original, floats] : bf16_copies()) {
    if (used_arrays.contains(&copy)) copy = backend.make<float>(floats / 2);
  }
  has_bf16_weights_ = used_arrays.contains(&arrays_.bf16_weights);
}

// In an evaluation no sample depends on another, so several micro-batches can go at once.
int Model::largest_evaluation_batch(const Forward& forward) {
  constexpr int kEnoughSamples = 2048;
  const size_t room = backend_.evaluation_bytes();
  if (room == 0 || micro_batch_size_ >= kEnoughSamples) return micro_batch_size_;
  Tape tape(evaluated_, micro_batch_size_, /*training=*/false, &backend_);
  forward(tape);
  OpList list = tape.finish();
  BufferPool pool;
  pool.assign(list.ops);
  const size_t fitting = room / std::max<size_t>(pool.bytes(), 1);
  return micro_batch_size_ *
         static_cast<int>(std::clamp<size_t>(fitting, 1, kEnoughSamples / micro_batch_size_));
}

std::array<Model::Bf16Copy, 3> Model::bf16_copies() {
  return {{{arrays_.bf16_weights, arrays_.weights, layout().size()},
           {arrays_.bf16_frozen, arrays_.frozen, frozen_layout().size()},
           {arrays_.bf16_constants, arrays_.constants, arrays_.constant_layout.size()}}};
}

void Model::refresh_bf16_copies() {
  for (const auto& [copy, original, floats] : bf16_copies()) {
    if (!copy) continue;
    backend_.run(CopyBlocks{blocks_of(original.get(), floats),
                            blocks_of(copy.get(), floats).with_type(Tensor::bf16)});
  }
}

void Model::backpropagate(const MicroBatch& batch) {
  for (const Op& op : training_.ops) backend_.replay(op, batch);
}

Tensor Model::evaluate(const MicroBatch& batch) {
  for (const Op& op : evaluation_.ops) backend_.replay(op, batch);
  return output_of(batch);
}

Tensor Model::weights_in(OpList& step, Shard part) const {
  return step.blocks(arrays_.weights, part.offset, part.floats);
}

Tensor Model::bf16_weights_in(OpList& step, Shard part) const {
  if (!has_bf16_weights_) return {};
  return step.blocks(arrays_.bf16_weights, part.offset, part.floats).with_type(Tensor::bf16);
}

Tensor Model::gradients_in(OpList& step, Shard part) const {
  return step.blocks(arrays_.gradients, part.offset, part.floats);
}

Tensor Model::loss_in(OpList& step) const {
  return step.make({nullptr, {loss_floats()}},
                   {.array = &arrays_.gradients, .offset = layout().size()});
}

void Model::record_moving_average(OpList& step) const {
  const auto rate = static_cast<float>(1 - ema_decay_.value_or(0));
  const auto move = [&](const auto& values, const auto& average, size_t floats) {
    if (floats == 0) return;
    step.ops.emplace_back(MoveAverage{.rate = rate,
                                      .values = step.blocks(values, 0, floats),
                                      .average = step.blocks(average, 0, floats)});
  };
  // An update that has just had all the weights in hand moves their average in the same pass.
  const Update* last = step.ops.back().get_if<Update>();
  if (ema_decay_ && last != nullptr && std::cmp_equal(last->weights.size(), layout().size())) {
    Update update = *last;
    update.average = step.blocks(average_.weights, 0, layout().size());
    update.average_rate = rate;
    step.ops.back() = update;
  } else {
    move(arrays_.weights, average_.weights, average_.layout.size());
  }
  move(arrays_.buffers, average_.buffers, average_.buffer_layout.size());
}

Arrays Model::arrays() const {
  return {{weights(), layout().size()},
          {arrays_.buffers.get(), arrays_.buffer_layout.size()},
          {arrays_.frozen.get(), arrays_.frozen_layout.size()},
          {average_.weights.get(), average_.layout.size()},
          {average_.buffers.get(), average_.buffer_layout.size()}};
}

Arrays Model::replicated_arrays() const {
  return {{weights(), layout().size()},
          {arrays_.frozen.get(), arrays_.frozen_layout.size()},
          {arrays_.constants.get(), arrays_.constant_layout.size()},
          {average_.weights.get(), average_.layout.size()}};
}

StateDict Model::random_state_dict(uint64_t seed) const {
  StateDict tensors = layout().random_tensors(seed);
  tensors.merge(arrays_.buffer_layout.random_tensors(seed));
  tensors.merge(frozen_layout().random_tensors(seed));
  return tensors;
}

// Counts are not averaged.
StateDict Model::average_state_dict(const Downloader& download) const {
  StateDict tensors = average_.export_tensors(download);
  for (const auto& [name, tensor] : ema_decay_ ? state_dict(download) : StateDict()) {
    if (tensor.is_count) tensors[name] = tensor;
  }
  return tensors;
}

void Model::draw_weights(uint64_t seed) {
  layout().draw(backend_, seed, weights());
  arrays_.buffer_layout.draw(backend_, seed, arrays_.buffers.get());
  frozen_layout().draw(backend_, seed, arrays_.frozen.get());
  if (ema_decay_) average_.import_tensors(backend_, state_dict());
  refresh_bf16_copies();
}

// The device counts them. Only if there are any does the host look for the name.
std::optional<std::string> Model::first_not_finite() const {
  const Sums none;
  backend_.upload(not_finite_.get(), &none, sizeof none);
  for (const std::span<float> array : arrays()) {
    if (!array.empty())
      backend_.run(CountNotFinite{blocks_of(array.data(), array.size()), not_finite_.get()});
  }
  if (backend_.read(not_finite_.get()).first == 0) return std::nullopt;
  const std::optional<std::string> name = ddp::first_not_finite(state_dict());
  return name ? name : ddp::first_not_finite(average_state_dict(backend_.downloader()));
}

void Model::load_constants(const StateDict& tensors) {
  arrays_.constant_layout.import_tensors(backend_, tensors, arrays_.constants.get());
  refresh_bf16_copies();
}

void Model::load_state_dict(const StateDict& tensors, const StateDict& average) {
  arrays_.import_tensors(backend_, tensors);
  if (ema_decay_) average_.import_tensors(backend_, average.empty() ? tensors : average);
  refresh_bf16_copies();
}

}  // namespace ddp
