#include "app/check/probes.h"
#include "app/data/synthetic.h"
#include "app/tasks/images_of.h"
#include "engine/core/stopwatch.h"
#include "engine/cpu/plain_backend.h"
#include "engine/train/step.h"

namespace ddp {
namespace {

// Steps on one batch, again and again.
class Trial {
 public:
  Trial(Backend& backend, Model& model)
      : replica_{alone_, backend, model},
        data_(backend, images_of(synthetic_images(kTrialBatch, /*seed=*/0), {})),
        optimizer_(backend, model, {}),
        state_(backend.make<StepState>()) {
    // Near zero, rounding could switch a ReLU, and healthy devices would differ.
    StateDict weights = model.layout().random_tensors(0);
    weights.at("net.0.bias").read = [](int64_t first, std::span<float> bias) {
      for (float& value : bias) value = first++ % 2 == 0 ? 4 : -4;
    };
    model.load_state_dict(weights);
  }

  void step(float lr) {
    const StepState start{.lr = lr};
    replica_.backend.upload(state_.get(), &start, sizeof start);
    Step::Observer nobody;
    step_.run(data_.samples(), kTrialBatch, nobody);
    replica_.backend.read(state_.get());
  }

 private:
  World alone_{{}, {}, {}};
  std::unique_ptr<Communicator> communicator_ = make_mpi_communicator(alone_);
  Replica replica_;
  ImageLoader data_;
  Optimizer optimizer_;
  std::shared_ptr<StepState> state_;
  Step step_{replica_,
             std::make_unique<Reducer>(replica_.model, *communicator_, optimizer_),
             {.state = state_.get(), .largest_batch = kTrialBatch, .fuses = false}};
};

double largest_gap(const StateDict& a, const StateDict& b) {
  if (first_not_finite(a)) return INFINITY;
  float gap = 0;
  for (const auto& [name, tensor] : a) {
    const std::vector<float> own = tensor.values();
    const std::vector<float> other = b.at(name).values();
    for (size_t i = 0; i < other.size(); ++i) {
      gap = std::max(gap, std::abs(own[i] - other[i]));
    }
  }
  return gap;
}

}  // namespace

Classification trial_task() {
  return {{.input = {1, 28, 28}, .model = "mlp", .hidden = {256}, .classes = 10}, {}};
}

TrialStep take_trial_step(Backend& backend, Model& model) {
  PlainBackend plain;
  Model expected(plain, trial_task().as_forward(), kTrialBatch);
  Trial(plain, expected).step(0.1F);
  Trial trial(backend, model);
  trial.step(0.1F);
  const double difference = largest_gap(model.state_dict(), expected.state_dict());

  const Stopwatch stopwatch;
  int steps = 0;
  for (; steps == 0 || stopwatch.seconds() < 0.2; ++steps) trial.step(0);
  return {difference, stopwatch.seconds() / steps};
}

}  // namespace ddp
