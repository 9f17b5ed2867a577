#include "engine/train/evaluation.h"

namespace ddp {
namespace {

// One sample's values, with its channels first.
void copy_sample(const Tensor& tensor, int n, float* to) {
  const bool is_image = tensor.rank == 4;
  for (int r = 0; r < tensor.area(); ++r) {
    const ptrdiff_t row = (ptrdiff_t{n} * tensor.area() + r) * tensor.stride;
    for (int c = 0; c < tensor.cols(); ++c) {
      to[is_image ? c * tensor.area() + r : r * tensor.cols() + c] =
          tensor.type == Tensor::i32 ? static_cast<float>(tensor.as<int32_t>()[row + c])
                                     : tensor.as<float>()[row + c];
    }
  }
}

std::vector<int64_t> pytorchs_shape(const Tensor& tensor, int count) {
  if (tensor.rank == 4) return {count, tensor.cols(), tensor.height(), tensor.width()};
  if (tensor.type == Tensor::i32 && tensor.cols() == 1) return {count};
  return {count, tensor.cols()};
}

}  // namespace

// A model of no layers repeats the step's own input operations, whose randomness has no state.
StateDict dump_batch(const Replica& replica, const Task& task, const Samples& samples,
                     StepState* state, int global_batch_size) {
  Inputs inputs;
  const auto record = [&](Tape& tape) {
    if (tape.training) inputs = task.inputs(tape);
    for (const auto& input : inputs) Storage::of(input.second).is_output = true;
    return Tensor();
  };
  Model model(replica.backend, record, replica.model.micro_batch_size());

  const int position = replica.backend.read(state).position;
  const auto index_of = [&](int dealt) {
    if (samples.indices == nullptr) return dealt;
    return replica.backend.read(samples.indices + (position + dealt) % samples.period);
  };
  std::map<std::string, std::vector<float>> values;
  const MicroBatch whole{.samples = samples, .state = state, .global_size = global_batch_size};
  replica.for_each_micro_batch(whole, global_batch_size, [&](const MicroBatch& batch) {
    model.backpropagate(batch);
    for (const auto& [name, input] : inputs) {
      Tensor tensor = located(input, batch);
      const size_t each = static_cast<size_t>(tensor.area()) * tensor.cols();
      values[name].resize(each * global_batch_size);
      if (batch.size == 0) continue;
      std::vector<float> host(tensor.size());
      replica.backend.download(host.data(), tensor.data, host.size() * sizeof(float));
      tensor.data = host.data();
      for (int n = 0; n < batch.size; ++n)
        copy_sample(tensor, n, &values[name][each * index_of(batch.first + n * batch.stride)]);
    }
  });

  StateDict tensors;
  for (const auto& [name, input] : inputs) {
    const auto all = std::make_shared<std::vector<float>>(std::move(values[name]));
    replica.world.all_reduce(*all);  // each rank has zeros for the others' samples
    const auto read = [all](int64_t first, std::span<float> part) {
      std::copy_n(all->begin() + first, part.size(), part.begin());
    };
    tensors[name] = {pytorchs_shape(input, global_batch_size), read, input.type == Tensor::i32};
  }
  return tensors;
}

}  // namespace ddp
