#include "engine/train/listing.h"

#include "engine/core/log.h"
#include "engine/train/proven.h"
#include "engine/train/reduce_scatter.h"
#include "engine/train/step.h"

namespace ddp {
namespace {

std::string shape_text(const Tensor& tensor) {
  std::vector<int> extents(tensor.shape + 4 - tensor.rank, tensor.shape + 4);
  if (tensor.rank > 1) extents[0] = tensor.count();
  constexpr std::array kTypes{"f32", "bf16", "i32", "u8"};
  return fmt::format("{}[{}]", kTypes.at(tensor.type), fmt::join(extents, ","));
}

struct OpCost {
  std::string shapes;
  int64_t bytes = 0;  // of each tensor once, without its padding; twice if it is read and written
  int64_t flops = 0;  // of the matrix products
};

OpCost cost_of(Op op, const MicroBatch& batch) {
  if (op.signature().is_only_a_wait) return {.shapes = "->"};
  // A fusion may name a tensor several times. What it has written itself, it need not read.
  std::set<void*> read, written;
  std::vector<std::string> inputs, outputs;
  OpCost cost;
  const auto count = [&](Tensor tensor, std::set<void*>& seen, std::vector<std::string>& shapes) {
    if (!seen.insert(tensor.data).second) return;
    if (Storage::of(tensor).per_sample) tensor.shape[0] = Storage::of(tensor).count_in(batch);
    shapes.push_back(shape_text(tensor));
    cost.bytes += tensor.rows() * tensor.cols() * tensor.element_bytes();
  };
  for (const Signature::Argument& argument : op.signature()) {
    const Tensor& tensor = *argument.tensor;
    const bool is_read = argument.access != Signature::kWrite && !written.contains(tensor.data);
    if (is_read) count(tensor, read, inputs);
    if (argument.access != Signature::kRead) count(tensor, written, outputs);
    if (Storage::of(tensor).per_sample)
      argument.tensor->shape[0] = Storage::of(tensor).count_in(batch);
  }
  cost.shapes = fmt::format("{} -> {}", fmt::join(inputs, " "), fmt::join(outputs, " "));
  cost.flops = std::llround(2 * op.signature().multiply_adds);
  return cost;
}

const char* form_text(const Backend& backend, const Op& op) {
  if (op.get_if<Collective>() != nullptr) return "collective";
  return backend.form_of(op) == Form::tuned ? "tuned" : "plain";
}

}  // namespace

std::string list_step(Device& device) {
  const StepConfig& config = device.config();
  const int global_batch_size = device.largest_batch();
  const Replica replica = device.replica();
  const Optimizer optimizer(replica.backend, replica.model, config.update,
                            optimizer_shards(config, replica.world, replica.model));
  Communicator& communicator = device.connect();
  std::optional<Step> step;
  make_with_proven_kernels(replica.world, replica.backend, [&] {
    step.emplace(make_step(replica, communicator, optimizer, config,
                           {.state = nullptr, .largest_batch = global_batch_size}));
  });

  OpCost total;
  int64_t operations = 0;
  int micro_batches = 0;
  step->for_each_phase({}, global_batch_size, /*rows_of=*/{},
                       [&](const auto& phase, auto ops, const auto& batch) {
                         micro_batches += phase.kind == Step::Phase::forward ? 1 : 0;
                         for (const Op& op : ops) {
                           const OpCost cost = cost_of(op, batch);
                           total.bytes += cost.bytes;
                           total.flops += cost.flops;
                           operations += op.get_if<EndOfMicroBatch>() == nullptr ? 1 : 0;
                         }
                       });

  std::string text;
  const MicroBatch full{.size = replica.model.micro_batch_size()};
  for (const Op& op : step->ops()) {
    if (op.get_if<EndOfMicroBatch>() != nullptr) {
      text += fmt::format("(the lines above run for each of {} micro-batches)\n", micro_batches);
      continue;
    }
    const OpCost cost = cost_of(op, full);
    text += fmt::format("{:<26} {:<72} {:<10} {:>12} bytes {:>14} FLOPs\n", name_of(op),
                        cost.shapes, form_text(replica.backend, op), cost.bytes, cost.flops);
  }
  return text + fmt::format("total: {}, {} bytes, {} FLOPs; memory: {:.0f} bytes",
                            count_of(operations, "operation"), total.bytes, total.flops,
                            device.counted_bytes());
}

}  // namespace ddp
