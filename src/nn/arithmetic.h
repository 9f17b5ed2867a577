// What every backend's kernels work out alike, on the host or on a GPU.
#pragma once

#include "nn/backend.h"
#include "util/random.h"

namespace ddp {

// Counts a step, moves its *loss into the state, and sets the next one's learning rate.
DDP_ANYWHERE inline void end_step(const Schedule& schedule, StepState* state, int samples,
                                  float* loss) {
  state->step += 1;
  state->position += samples;
  state->loss_sum += *loss;
  state->lr = static_cast<float>(schedule.at(state->step));
  state->step_loss = *loss / samples;
  *loss = 0;
}

// Dropout's factors for one row of a batch. They are a function of seed, step, sample and unit, so
// they need no memory, and neither the rank nor the micro-batch that takes a sample changes them.
class DropoutMask {
 public:
  DDP_ANYWHERE DropoutMask(const Dropout& dropout, const Batch& batch, int row)
      : random_(dropout.seed, Purpose::dropout, batch.state->step),
        first_((int64_t{batch.samples.order[position_of(batch, row)]} << 32) + dropout.first_unit),
        probability_(dropout.probability),
        scale_(1 / (1 - dropout.probability)) {}

  // A product, since the processor could never predict a branch.
  DDP_ANYWHERE float operator[](int unit) const {
    return scale_ * static_cast<float>(random_.uniform(first_ + unit) >= probability_);
  }

 private:
  Random random_;
  uint64_t first_;
  float probability_;
  float scale_;
};

// The arrays that a sink writes. The host can work these out, since they do not need the state.
struct GradientPlace {
  DDP_ANYWHERE GradientPlace(const LinearParams& layer, GradientSink sink)
      : weight(sink.mode == GradientSink::descend ? layer.weight : layer.dweight),
        bias(sink.mode == GradientSink::descend ? layer.bias : layer.dbias),
        keep(sink.mode != GradientSink::overwrite) {}

  Matrix weight;
  Matrix bias;
  bool keep;
};

// A sink as arithmetic: target = (keep ? target : 0) + scale * gradient.
struct GradientTarget : GradientPlace {
  DDP_ANYWHERE GradientTarget(const LinearParams& layer, GradientSink sink)
      : GradientPlace(layer, sink),
        scale(sink.mode == GradientSink::descend ? -sink.state->lr : 1) {}

  float scale;
};

// What clip_grad_norm_ multiplies gradients by, if it is below 1.
DDP_ANYWHERE inline float clip_factor(float max_norm, double sum_of_squares) {
  return max_norm / (static_cast<float>(std::sqrt(sum_of_squares)) + 1e-6F);
}

}  // namespace ddp
