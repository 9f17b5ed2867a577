// What a device must offer to train a model. C++17, so that old CUDA toolkits can include it.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "nn/batch.h"
#include "nn/matrix.h"
#include "nn/schedule.h"
#include "util/timeline.h"

namespace ddp {

// Zeroes activations at random, and scales the others up to keep the mean.
struct Dropout {
  float probability = 0;
  uint64_t seed = 0;
  int first_unit = 0;  // hidden units are numbered through all layers
};

// A sample's loss: PyTorch's CrossEntropyLoss, or its MSELoss against the one-hot label.
struct Criterion {
  enum Kind { cross_entropy, mse };
  Kind kind = cross_entropy;
  float smoothing = 0;  // the part of the label that is spread over all classes

  DDP_ANYWHERE float target(bool is_label, int classes) const {
    return smoothing / classes + (is_label ? 1 - smoothing : 0);
  }
};

// y = x weight^T + bias, then ReLU if asked.
struct LinearParams {
  Matrix weight;   // (out, in)
  Matrix bias;     // (1, out)
  Matrix dweight;  // (out, in)
  Matrix dbias;    // (1, out)
  bool relu = false;
};

// Where backward puts a parameter's gradient g.
struct GradientSink {
  enum Mode {
    overwrite,   // gradient = g
    accumulate,  // gradient += g
    descend,     // parameter -= lr * g: plain SGD, with no trip through the gradient array
  };
  Mode mode = overwrite;
  const StepState* state = nullptr;
};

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
};

// Flat arrays of `size` floats. A moment is null where the rule keeps none.
struct UpdateArrays {
  float* weights = nullptr;
  const float* gradients = nullptr;
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  std::size_t size = 0;
};

struct Score {
  double loss_sum = 0;
  double correct = 0;
};

// A score as means over the samples.
struct Evaluation {
  double loss = 0;
  double accuracy = 0;
};

class ImageOps;

// Operations are queued and return nothing; only upload() and download() wait for them. Their
// pointers are to backend memory, and each accepts a batch of no rows.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string device() const = 0;   // as --device names it
  virtual std::string details() const = 0;  // such as the instruction set

  // Zeroed, and aligned to 256 bytes.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  // Read-only host data as backend memory, without a copy where the device can read the host's.
  virtual std::shared_ptr<const void> place(std::shared_ptr<const void> host,
                                            std::size_t bytes) = 0;
  virtual void upload(void* to, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* from, std::size_t bytes) = 0;

  // Returns a function that queues the operations of `step` so many times, at less cost if it can.
  virtual std::function<void(int64_t)> record(std::function<void()> step) {
    return [step = std::move(step)](int64_t steps) {
      for (; steps > 0; --steps) step();
    };
  }

  // The time at which the operations queued so far are done. Not within a recording.
  virtual Stamp stamp(Timeline& timeline) { return timeline.now(); }

  // Names what the host does between the two, for the device's profiler.
  virtual void open_range(const char* /*name*/) {}
  virtual void close_range() {}

  virtual ImageOps& image_ops() = 0;

  // Copies the batch's grey samples, normalised, into x (rows, features) and labels (rows).
  // No other operation may write that x.
  virtual void gather(const Batch& batch, Matrix x, int32_t* labels) = 0;

  // x (rows, in) -> y (rows, out).
  virtual void linear_forward(const LinearParams& layer, Matrix x, Matrix y) = 0;

  // From forward's x and y, and dy (rows, out), which it may overwrite. dx (rows, in) may be null.
  virtual void linear_backward(const LinearParams& layer, Matrix x, Matrix y, Matrix dy, Matrix dx,
                               GradientSink sink) = 0;

  // Multiplies x (rows, units) by the batch's masks: activations forward, and gradients backward.
  virtual void dropout(const Dropout& dropout, const Batch& batch, Matrix x) = 0;

  // Adds each row's loss to *loss. dlogits, which may be logits, becomes its gradient times
  // `scale`.
  virtual void loss_backward(Criterion criterion, Matrix logits, const int32_t* labels, float scale,
                             Matrix dlogits, float* loss) = 0;

  // linear_forward, loss_backward and linear_backward of the last layer in one; logits is scratch.
  // Returns false, having done nothing, where the backend has no such kernel for this shape.
  virtual bool fused_head(Criterion /*criterion*/, const LinearParams& /*layer*/, Matrix /*x*/,
                          const int32_t* /*labels*/, float /*scale*/, Matrix /*logits*/,
                          Matrix /*dx*/, GradientSink /*sink*/, float* /*loss*/) {
    return false;
  }

  // The same with gather too, for a model of one layer; labels is scratch as well.
  virtual bool fused_classifier(Criterion /*criterion*/, const Batch& /*batch*/,
                                const LinearParams& /*layer*/, Matrix /*logits*/,
                                int32_t* /*labels*/, float /*scale*/, GradientSink /*sink*/,
                                float* /*loss*/) {
    return false;
  }

  // Adds the rows' losses and right answers to *total.
  virtual void score(Criterion criterion, Matrix logits, const int32_t* labels, Score* total) = 0;

  // Scales `size` gradients, a multiple of kRowAlignment, down to a norm of at most `max_norm`.
  virtual void clip(float* gradients, std::size_t size, float max_norm) = 0;

  // One optimizer step, in PyTorch's arithmetic.
  virtual void update(const UpdateRule& rule, const UpdateArrays& arrays,
                      const StepState* state) = 0;

  // Ends a step of `samples` samples on all ranks, as end_step() in arithmetic.h does.
  virtual void advance(const Schedule& schedule, StepState* state, int samples, float* loss) = 0;

  template <class T>
  std::shared_ptr<T> make(std::size_t count = 1) {
    return std::static_pointer_cast<T>(allocate(count * sizeof(T)));
  }

  template <class T>
  T read(const T* from) {
    T value;
    download(&value, from, sizeof value);
    return value;
  }
};

}  // namespace ddp
