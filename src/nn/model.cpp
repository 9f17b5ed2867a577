#include "nn/model.h"

#include <algorithm>

#include "ops/arguments.h"
#include "ops/fusion.h"

namespace ddp {
namespace {

// Turns a tape's tensor into a view of its memory.
void locate(Tensor& tensor, const MicroBatch& batch) {
  const Storage& storage = Storage::of(tensor);
  tensor.data = storage.array->get() + storage.offset;
  if (storage.per_sample) tensor.shape[0] = batch.size;
}

}  // namespace

Outline::Outline(const Forward& forward) {
  Tape tape(arrays, /*micro_batch_size=*/1, /*training=*/false);
  forward(tape);
  multiply_adds = tape.multiply_adds;
}

bool Outline::is_dense() const {
  const auto is_filter = [](const auto& parameter) { return parameter.shape.size() == 4; };
  return arrays.buffer_layout.size() == 0 &&
         std::ranges::none_of(arrays.layout.parameters(), is_filter);
}

Model::Model(Backend& backend, const Forward& forward, int micro_batch_size)
    : backend_(backend),
      training_{{arrays_, micro_batch_size, /*training=*/true}},
      evaluation_{{arrays_, micro_batch_size, /*training=*/false}} {
  for (Recording* each : {&training_, &evaluation_}) each->output = forward(each->tape);
  if (evaluation_.output) Storage::of(evaluation_.output).is_output = true;
  for (Recording* each : {&training_, &evaluation_}) {
    each->ops = each->tape.finish();
    backend.rewrite(each->ops);
    pool_.assign(each->ops);
  }
  // A gradient is final once no later operation writes it, or any behind it.
  final_from_.resize(training_.ops.size());
  for (size_t i = final_from_.size(), unfinished = 0; i-- > 0;) {
    final_from_[i] = unfinished;
    for (const Tensor& tensor : tensors_of(training_.ops[i])) {
      unfinished = std::max(unfinished, Storage::of(tensor).end);
    }
  }
  pool_.allocate(backend);
  arrays_.weights = backend.make<float>(layout().size() + 1);
  arrays_.gradients = backend.make<float>(layout().size() + 1);
  if (!buffers().empty()) arrays_.buffers = backend.make<float>(buffers().size());
}

void Model::replay(Op op, const MicroBatch& batch) {
  if (!batch.is_first) {
    // A computed weight's gradient starts anew, as an activation's does.
    for_each_argument<Gradient>(op,
                                [](Gradient& to) { to.accumulate |= Storage::of(to).end != 0; });
  }
  for_each_argument<Tensor>(op, [&](Tensor& tensor) { locate(tensor, batch); });
  for_each_argument<MicroBatch>(op, [&](MicroBatch& own) { own = batch; });
  backend_.run(op);
}

void Model::backpropagate(const MicroBatch& batch, const std::function<void(size_t)>& finished) {
  size_t told = layout().size();
  for (size_t i = 0; i < training_.ops.size(); ++i) {
    replay(training_.ops[i], batch);
    if (final_from_[i] < told) finished(told = final_from_[i]);
  }
}

Tensor Model::evaluate(const MicroBatch& batch) {
  for (const Op& op : evaluation_.ops) replay(op, batch);
  Tensor output = evaluation_.output;
  locate(output, batch);
  return output;
}

bool Model::can_fuse_sgd() const {
  Ops trial = training_.ops;
  return ddp::fuse_sgd(trial);
}

void Model::fuse_sgd() { ddp::fuse_sgd(training_.ops); }

StateDict Model::random_state_dict(uint64_t seed) const {
  StateDict tensors = layout().random_tensors(seed);
  tensors.merge(arrays_.buffer_layout.random_tensors(seed));
  return tensors;
}

StateDict Model::state_dict() const {
  StateDict tensors = layout().export_tensors(backend_, weights());
  if (arrays_.buffers)
    tensors.merge(arrays_.buffer_layout.export_tensors(backend_, buffers().data()));
  return tensors;
}

void Model::load_state_dict(StateDict tensors) {
  const StateDict statistics = arrays_.buffer_layout.take_own(tensors);
  layout().import_tensors(backend_, tensors, weights());
  if (arrays_.buffers) arrays_.buffer_layout.import_tensors(backend_, statistics, buffers().data());
}

}  // namespace ddp
