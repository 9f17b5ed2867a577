// What follows the all-reduce. The tensors are the flat arrays of all parameters, in blocks.
#pragma once

#include "engine/ops/signature.h"

namespace ddp {

// Each parameter starts a block of so many floats.
constexpr int kParameterBlock = 64;

// Absent if the array is.
inline Tensor blocks_of(float* array, size_t floats) {
  return array != nullptr
             ? matrix_at(array, floats / kParameterBlock, kParameterBlock, kParameterBlock)
             : Tensor();
}

struct UpdateRule {
  enum Kind { sgd, adam, adamw };
  Kind kind = sgd;
  float momentum = 0;
  float weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  float eps = 1e-8F;
  bool nesterov = false;
  float max_norm = 0;  // of the gradients; 0: no limit
  bool decay_all = true;

  int moments() const { return kind != sgd ? 2 : momentum != 0 ? 1 : 0; }

  // Whether a step is just weights -= lr * gradients, which backward can do by itself.
  bool is_plain_sgd() const { return moments() == 0 && weight_decay == 0 && max_norm == 0; }

  // After so many steps: what multiplies the update, and the root of Adam's second moment.
  DDP_ANYWHERE float step_size(float lr, int64_t step) const {
    return kind != sgd ? lr / correction(beta1, step) : lr;
  }
  DDP_ANYWHERE float unbias(int64_t step) const {
    return kind != sgd ? 1 / sqrtf(correction(beta2, step)) : 1;
  }

  // Adam's moments start at zero, and dividing by 1 - beta^t takes that bias out. This form loses
  // no digits where beta^t is near 1, and needs no doubles, in which most GPUs are slow.
  DDP_ANYWHERE static float correction(double beta, int64_t step) {
    return -expm1f((step + 1) * log1pf(static_cast<float>(beta - 1)));
  }
};

// The square of the gradients' norm, for clipping. Each rank works it out for itself, and replicas
// stay equal only if all get the same bits. Exact squares in a fixed order give them anywhere.
struct SumSquares {
  Tensor gradients;
  Tensor sum;  // (1)
  bool accumulate = false;

  void declare(Signature& op) { op.reads(gradients).updates(sum); }
  template <class Loops>
  void run(Loops& on) const {
    on.total(gradients, *this);
  }

  template <class Lanes>
  DDP_ANYWHERE Sums row(int r, Lanes lanes) const {
    double squares = 0;
    for (int c = lanes.first; c < gradients.cols(); c += lanes.count) {
      squares += double{gradients[r][c]} * gradients[r][c];
    }
    return {squares};
  }
  DDP_ANYWHERE void finish(Sums squares) const {
    sum[0][0] = static_cast<float>(squares.first + (accumulate ? sum[0][0] : 0));
  }
};

DDP_ANYWHERE inline float moved_average(float average, float value, float rate) {
  return average + rate * (value - average);
}

// One optimizer step, in PyTorch's arithmetic, with all else that goes over every weight. The
// learning rate and the step come from backend memory: a graph replays its kernels with the
// arguments that they were captured with.
struct Update {
  UpdateRule rule;
  StepState* state{};
  Tensor weights, gradients;
  Tensor first_moment{}, second_moment{};  // where the rule keeps them

  // These are optional.
  Tensor exempt{};  // a byte a block, 1 where there is no decay
  Tensor
      squared_norm{};  // (1), of all gradients: they are taken as clip_grad_norm_ would leave them
  Tensor bf16_weights{};  // gets the new weights, rounded
  Tensor average{};       // moves towards them, as in MoveAverage
  float average_rate = 0;

  void declare(Signature& op) {
    op.reads(state, gradients, exempt, squared_norm)
        .updates(weights, first_moment, second_moment, average)
        .writes(bf16_weights)
        .includes(static_cast<bool>(squared_norm), "Clip")
        .includes(static_cast<bool>(average), "MoveAverage")
        .includes(static_cast<bool>(bf16_weights), "Cast");
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(weights.rows(), weights.cols(), *this);
  }

  DDP_ANYWHERE float decay(int r) const {
    return exempt && exempt.as<uint8_t>()[r] != 0 ? 0 : rule.weight_decay;
  }

  // A NaN stays one.
  DDP_ANYWHERE float clip_factor() const {
    const float factor = squared_norm ? rule.max_norm / (sqrtf(squared_norm[0][0]) + 1e-6F) : 1;
    return factor >= 1 ? 1 : factor;
  }

  // What is the same for all weights of a block.
  struct Factors {
    float clip, keep, decay, step_size, unbias;
  };
  DDP_ANYWHERE Factors factors_of(int r) const {
    const bool is_decoupled = rule.kind == UpdateRule::adamw;
    return {clip_factor(), is_decoupled ? 1 - state->lr * decay(r) : 1, is_decoupled ? 0 : decay(r),
            rule.step_size(state->lr, state->step), rule.unbias(state->step)};
  }

  // Returns the new weight, and moves the moments that the rule keeps.
  DDP_ANYWHERE float stepped(const Factors& by, float weight, float gradient, float& first,
                             float& second) const {
    const float w = weight * by.keep;
    float g = gradient * by.clip + by.decay * w;
    if (rule.kind != UpdateRule::sgd) {
      first += static_cast<float>(1 - rule.beta1) * (g - first);
      second += static_cast<float>(1 - rule.beta2) * (g * g - second);
      g = first / (sqrtf(second) * by.unbias + rule.eps);
    } else if (rule.momentum != 0) {
      first = rule.momentum * first + g;
      g = rule.nesterov ? g + rule.momentum * first : first;
    }
    return w - by.step_size * g;
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int r, Lanes lanes) const {
    const Factors factors = factors_of(r);
    for (int c = lanes.first; c < weights.cols(); c += lanes.count) {
      float first = first_moment ? first_moment[r][c] : 0;
      float second = second_moment ? second_moment[r][c] : 0;
      const float weight = stepped(factors, weights[r][c], gradients[r][c], first, second);
      weights[r][c] = weight;
      if (first_moment) first_moment[r][c] = first;
      if (second_moment) second_moment[r][c] = second;
      if (bf16_weights) bf16_weights.set(r, c, weight);
      if (average) average[r][c] = moved_average(average[r][c], weight, average_rate);
    }
  }
};

// The learning rate as a function of the steps done, so that a recorded step can work it out.
struct Schedule {
  enum Kind { constant, cosine, linear };
  Kind kind = constant;
  double lr = 0;
  double min_lr = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  int64_t decay_steps = 0;  // where it reaches min_lr, if not at the run's end

  DDP_ANYWHERE double at(int64_t step) const {
    if (step < warmup_steps) return lr * (step + 1) / warmup_steps;
    if (kind == constant) return lr;
    const int64_t end = decay_steps != 0 ? decay_steps : total_steps;
    if (step >= end) return min_lr;
    const double done = static_cast<double>(step - warmup_steps) / (end - warmup_steps);
    return min_lr + (lr - min_lr) * (kind == linear ? 1 - done : (1 + std::cos(M_PI * done)) / 2);
  }
};

// One step of an exponential moving average.
struct MoveAverage {
  float rate;  // 1 - decay
  Tensor values, average;

  void declare(Signature& op) { op.reads(values).updates(average); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(average, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    average[r][c] = moved_average(average[r][c], values[r][c], rate);
  }
};

// Counts a step, moves its loss into the state, and sets the next one's learning rate. It cannot be
// part of the update, where some of a GPU's threads would see the old step and some the new.
struct Advance {
  Schedule schedule;
  StepState* state{};
  MicroBatch batch{};
  Tensor loss;  // the whole loss, and then each logged term

  void declare(Signature& op) { op.reads(batch, state).updates(loss); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(loss.columns(0, 1), *this);
  }

  DDP_ANYWHERE void element(int /*r*/, int /*c*/) const {
    state->step += 1;
    state->position += batch.global_size;
    state->loss_sum += loss[0][0];
    state->lr = static_cast<float>(schedule.at(state->step));
    state->step_loss = loss[0][0] / batch.global_size;
    for (int term = 0; term + 1 < loss.cols(); ++term) {
      state->term_sums[term] += loss[0][1 + term];
      state->step_terms[term] = loss[0][1 + term] / batch.global_size;
    }
    for (int c = 0; c < loss.cols(); ++c) loss[0][c] = 0;
  }
};

using UpdateOps = std::tuple<SumSquares, Update, MoveAverage, Advance>;

}  // namespace ddp
