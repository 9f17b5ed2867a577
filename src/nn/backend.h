// What a device must offer to train a model. C++17, so that old CUDA toolkits can include it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "nn/schedule.h"
#include "util/random.h"
#include "util/timeline.h"

namespace ddp {

// Rows are padded with zeros to a multiple of 64 bytes, so that kernels need no tail loops. The
// multiple is odd because rows a power of two apart compete for the same few cache sets.
constexpr int kRowAlignment = 16;
DDP_ANYWHERE constexpr int row_stride(int cols) {
  return ((cols + kRowAlignment - 1) / kRowAlignment | 1) * kRowAlignment;
}

// A row-major view of backend memory.
struct Matrix {
  float* data = nullptr;
  int rows = 0;
  int cols = 0;

  DDP_ANYWHERE std::ptrdiff_t stride() const { return row_stride(cols); }
  DDP_ANYWHERE std::size_t size() const { return rows * stride(); }
  DDP_ANYWHERE float* operator[](int row) const { return data + row * stride(); }
  Matrix slice(int first_row, int count) const { return {(*this)[first_row], count, cols}; }
};

// All that changes from one step to the next. It lives in backend memory, so that a recorded step
// can be replayed without the host.
struct StepState {
  int64_t step = 0;      // optimizer steps done
  double loss_sum = 0;   // over this epoch's samples so far, on all ranks
  int32_t position = 0;  // samples done in this epoch
  float lr = 0;          // of the next step
  float step_loss = 0;   // the mean over the latest step's samples
};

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

// The model's input is pixel * scale + shift.
struct Affine {
  float scale = 1;
  float shift = 0;
};

// A data set in backend memory. An image's features are its channels, one after the other.
struct Samples {
  const uint8_t* pixels = nullptr;  // (the whole set, features)
  const int32_t* labels = nullptr;  // (the whole set)
  const int32_t* order = nullptr;   // (count): those to take, in this epoch's order
  int count = 0;
  int features = 0;
  float scale = 1;  // of the first channel, at hand for the kernels of grey images
  float shift = 0;
  const Affine* affine = nullptr;  // (channels)
};

// Some of a rank's samples: row r is samples.order[state->position + first + r * stride].
struct Batch {
  Samples samples;
  const StepState* state = nullptr;
  int first = 0;
  int stride = 1;
  int rows = 0;
};

// Where a batch's row stands in this epoch's order.
DDP_ANYWHERE inline int64_t position_of(const Batch& batch, int row) {
  return int64_t{batch.state->position} + batch.first + int64_t{row} * batch.stride;
}

DDP_ANYWHERE inline const uint8_t* pixels_at(const Samples& samples, int64_t position) {
  return samples.pixels + int64_t{samples.order[position]} * samples.features;
}

DDP_ANYWHERE inline int32_t label_at(const Samples& samples, int64_t position) {
  return samples.labels[samples.order[position]];
}

// Zeroes activations at random, and scales the others up to keep the mean.
struct Dropout {
  float probability = 0;
  uint64_t seed = 0;
  int first_unit = 0;  // hidden units are numbered through all layers
};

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

// What clip_grad_norm_ multiplies gradients by, if it is below 1.
DDP_ANYWHERE inline float clip_factor(float max_norm, double sum_of_squares) {
  return max_norm / (static_cast<float>(std::sqrt(sum_of_squares)) + 1e-6F);
}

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

  // Returns a function that queues the same operations as `step`, at less cost if it can.
  virtual std::function<void()> record(std::function<void()> step) = 0;

  // The time at which the operations queued so far are done. Not within a recording.
  virtual Stamp stamp(Timeline& timeline) { return timeline.now(); }

  // Names what the host does between the two, for the device's profiler.
  virtual void open_range(const char* /*name*/) {}
  virtual void close_range() {}

  virtual ImageOps& image_ops() = 0;

  // Copies the batch's grey samples, normalised, into x (rows, features) and labels (rows).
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

  // Ends a step of `samples` samples on all ranks, as end_step() does.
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

class ProfilerRange {
 public:
  ProfilerRange(Backend& backend, const char* name) : backend_(backend) {
    backend.open_range(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() { backend_.close_range(); }

 private:
  Backend& backend_;
};

// A matrix with memory of its own.
class MatrixBuffer {
 public:
  MatrixBuffer(Backend& backend, int rows, int cols)
      : memory_(backend.make<float>(Matrix{nullptr, rows, cols}.size())), cols_(cols) {}

  Matrix top(int rows) const { return {memory_.get(), rows, cols_}; }

 private:
  std::shared_ptr<float> memory_;
  int cols_;
};

}  // namespace ddp
