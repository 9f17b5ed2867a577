// How an operation finds the samples of a step.
#pragma once

#include "engine/ops/loops.h"

namespace ddp {

// A model may have some of its loss's terms logged by themselves, beside the whole loss.
constexpr int kMostLossTerms = 4;

// All that changes from one step to the next. It lives in backend memory, so that a recorded step
// can be replayed without the host.
struct StepState {
  int64_t step = 0;      // optimizer steps done
  double loss_sum = 0;   // over this epoch's samples so far, on all ranks
  int32_t position = 0;  // samples done in this epoch
  float lr = 0;          // of the next step
  float step_loss = 0;   // the mean over the latest global batch

  // As step_loss and loss_sum, for each logged term.
  float step_terms[kMostLossTerms]{};
  double term_sums[kMostLossTerms]{};
};

// The model's input is byte * scale + shift.
struct Affine {
  float scale = 1;
  float shift = 0;
};

// The samples that a loader keeps in backend memory: all of a data set, or those that are next.
struct Samples {
  const uint8_t* inputs = nullptr;  // (kept, features)
  const int32_t* labels = nullptr;  // of all the set's samples
  const int32_t* order = nullptr;   // (count): each position's sample, which keys its randomness
  const int32_t* slots = nullptr;   // (count): where among those kept each position's lies
  int count = 0;
  int features = 0;
  const Affine* affine = nullptr;  // (channels)
  int period = 0;  // if not 0, they are a ring buffer: `slots` has so many entries, and repeats
  // Optional, and as `slots`: where they were dealt by length, each one's index in its global
  // batch.
  const int32_t* indices = nullptr;
  const float* class_weights = nullptr;  // optional

  DDP_ANYWHERE const uint8_t* input_at(int64_t position) const {
    return inputs + int64_t{slots[period == 0 ? position : position % period]} * features;
  }
};

// The samples that a rank takes at once, and what becomes of their results.
struct MicroBatch {
  Samples samples{};
  StepState* state = nullptr;
  int first = 0;
  int stride = 1;
  int size = 0;
  float scale = 1;       // of each sample's gradient
  bool is_first = true;  // of its step; the others add to its gradients
  bool is_last = true;
  Sums* scores = nullptr;        // in an evaluation: each term's losses and right answers so far
  int global_size = 0;           // of the step's global batch
  bool moves_statistics = true;  // whether batch norm updates its running statistics
  // Of its packed tensors: at least its tokens. None gets more rows than it would have with
  // padding.
  int rows = INT32_MAX;

  // Where its n-th sample stands in this epoch's order.
  DDP_ANYWHERE int64_t position(int n) const {
    return int64_t{state->position} + first + int64_t{n} * stride;
  }
  // The number that keys its randomness. Without an order, that is its index in the global batch.
  DDP_ANYWHERE int64_t sample(int n) const { return sample_after(state->position, n); }
  // The same, for a kernel that has read the state's position once.
  DDP_ANYWHERE int32_t sample_after(int32_t done, int n) const {
    const int index = first + n * stride;
    if (samples.order != nullptr) return samples.order[done + index];
    return samples.indices != nullptr ? samples.indices[(done + index) % samples.period] : index;
  }
  DDP_ANYWHERE const uint8_t* input(int n) const { return samples.input_at(position(n)); }
  DDP_ANYWHERE int32_t label(int n) const { return samples.labels[sample(n)]; }
};

}  // namespace ddp
