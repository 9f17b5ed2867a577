#include "engine/train/step.h"

#include <algorithm>

#include "engine/train/reduce_scatter.h"

namespace ddp {

Step::Step(Replica replica, std::unique_ptr<Reducer> reducer, const Plan& plan)
    : replica_(replica),
      reducer_(std::move(reducer)),
      state_(plan.state),
      list_(replica.model.training_list()) {
  const Model& model = replica.model;
  Ops micro_batch;
  micro_batch.swap(list_.ops);
  const std::vector<size_t> offsets = final_offsets(micro_batch);
  size_t unfinished = model.layout().size();
  for (size_t i = 0; i < micro_batch.size(); ++i) {
    list_.ops.push_back(micro_batch[i]);
    if (offsets[i] >= unfinished) continue;
    unfinished = offsets[i];
    reducer_->record_bucket(list_, unfinished);
  }
  if (rank_batch_size(plan.largest_batch, 0, replica.world.size(), replica.chunk_size()) >
      model.micro_batch_size())
    list_.ops.emplace_back(EndOfMicroBatch());

  reducer_->record_all_reduce(list_);
  reducer_->record_update(list_);
  model.record_moving_average(list_);
  list_.ops.emplace_back(Advance{.schedule = plan.schedule, .loss = model.loss_in(list_)});

  if (plan.fuses) replica.backend.rewrite_step(list_);
  replica.backend.prepare_step(list_);
  find_phases();
}

// Forward and backward are cut where a layer's gradients become final. The update takes in the
// collectives that lie within it.
void Step::find_phases() {
  const std::vector<size_t> offsets = final_offsets(list_.ops);
  size_t unfinished = replica_.model.layout().size();  // gradients. With none, backward is over
  // Whether the operations are still those that run for each of several micro-batches.
  bool repeats = std::ranges::any_of(list_.ops, &Op::get_if<EndOfMicroBatch>);
  for (size_t i = 0; i < list_.ops.size(); ++i) {
    const Op& op = list_.ops[i];
    const auto* collective = op.get_if<Collective>();
    if (op.get_if<EndOfMicroBatch>() != nullptr) {
      phases_.back().end = i + 1;
      micro_batch_end_ = i + 1;
      repeats = false;
    } else if (collective != nullptr) {
      phases_.push_back({collective->waits ? Phase::wait : Phase::start_all_reduce, i + 1});
    } else if (unfinished == 0 && !repeats) {
      phases_.push_back({Phase::update, list_.ops.size()});
      return;
    } else if (offsets[i] < unfinished || unfinished == 0) {
      unfinished = offsets[i];
      phases_.push_back({phases_.empty() ? Phase::forward : Phase::backward, i + 1, unfinished});
    }
  }
}

void Step::run(const Samples& data, int global_batch_size, Observer& observer,
               const RowsOf& rows_of) const {
  for_each_phase(data, global_batch_size, rows_of,
                 [&](const Phase& phase, std::span<const Op> ops, const MicroBatch& batch) {
                   observer.begin(phase, batch);
                   for (const Op& op : ops) replica_.backend.replay(op, batch);
                   observer.end(phase);
                 });
}

Step make_step(Replica replica, Communicator& communicator, const Optimizer& optimizer,
               const StepConfig& config, Step::Plan plan) {
  Model& model = replica.model;
  const int ranks = replica.world.size();
  // A fused update would leave the verifier no gradients, and averaging would spread one rank's
  // wrong weight to all, where no comparison could find it.
  if (config.verify_every != 0) plan.fuses = false;
  const auto step_of = [&](std::unique_ptr<Reducer> reducer) {
    return Step(replica, std::move(reducer), plan);
  };
  const auto lone_step = [&] {
    return step_of(std::make_unique<Reducer>(model, communicator, optimizer));
  };
  if (config.scatters())
    return step_of(std::make_unique<ScatteringReducer>(replica, communicator, optimizer, config));
  if (ranks == 1) return lone_step();
  if (config.no_sync)
    return step_of(std::make_unique<UnsyncedReducer>(model, communicator, optimizer));
  if (config.reference)
    return step_of(std::make_unique<PlainReducer>(model, communicator, optimizer));

  // Averaging pays only where the backend fuses the update away.
  const size_t floats = model.layout().size();
  const auto is_update = [](const Op& op) { return op.get_if<Update>() != nullptr; };
  const bool may_average = config.update.is_plain_sgd() && model.loss_floats() == 1 &&
                           model.frozen_layout().size() == 0 &&
                           std::ranges::none_of(lone_step().ops(), is_update);
  if (may_average) {
    const auto average = communicator.prepare_average(model.weights_memory(), floats, model.loss());
    if (average)
      return step_of(
          std::make_unique<AveragingReducer>(model, communicator, optimizer, ranks, average));
  }
  // Where the backend makes one operation of all backward, a bucket would have nothing to overlap.
  if (!config.bucket_floats) {
    Step step = step_of(std::make_unique<PlainReducer>(model, communicator, optimizer));
    const bool starts_with_all_of_backward = step.ops().at(1).get_if<Collective>() != nullptr;
    if (starts_with_all_of_backward) return step;
  }
  const size_t bucket = config.bucket_floats.value_or(communicator.usual_bucket(floats));
  return step_of(std::make_unique<OverlappingReducer>(model, communicator, optimizer, bucket));
}

}  // namespace ddp
