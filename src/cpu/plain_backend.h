#pragma once

#include "nn/backend.h"

namespace ddp {

// Every operation as plain loops on one thread. --reference trains with it, and the tests hold
// the fast kernels equal to it.
class PlainBackend : public Backend {
 public:
  std::string device() const override { return "cpu"; }
  std::string details() const override { return "plain loops"; }

  std::shared_ptr<void> allocate(std::size_t bytes) override;
  std::shared_ptr<const void> place(std::shared_ptr<const void> host, std::size_t bytes) override;
  void upload(void* to, const void* host, std::size_t bytes) override;
  void download(void* host, const void* from, std::size_t bytes) override;
  std::function<void()> record(std::function<void()> step) override { return step; }

  void gather(const Batch& batch, Matrix x, int32_t* labels) override;
  void linear_forward(const LinearParams& layer, Matrix x, Matrix y) override;
  void linear_backward(const LinearParams& layer, Matrix x, Matrix y, Matrix dy, Matrix dx,
                       GradientSink sink) override;
  void cross_entropy(Matrix logits, const int32_t* labels, float scale, Matrix dlogits,
                     float* loss) override;
  bool fused_classifier(const Batch& batch, const LinearParams& layer, Matrix logits,
                        int32_t* labels, float scale, GradientSink sink, float* loss) override;
  void score(Matrix logits, const int32_t* labels, Score* total) override;
  void update(const UpdateRule& rule, const UpdateArrays& arrays, const StepState* state) override;
  void advance(StepState* state, int samples, float* loss) override;
};

// Where a batch's row stands in this epoch's order.
inline int64_t position_of(const Batch& batch, int row) {
  return int64_t{batch.state->position} + batch.first + int64_t{row} * batch.stride;
}

inline const uint8_t* pixels_at(const Samples& samples, int64_t position) {
  return samples.pixels + int64_t{samples.order[position]} * samples.features;
}

inline int32_t label_at(const Samples& samples, int64_t position) {
  return samples.labels[samples.order[position]];
}

// A sink as arithmetic: target = (keep ? target : 0) + scale * gradient.
struct GradientTarget {
  GradientTarget(const LinearParams& layer, GradientSink sink)
      : weight(sink.mode == GradientSink::descend ? layer.weight : layer.dweight),
        bias(sink.mode == GradientSink::descend ? layer.bias : layer.dbias),
        keep(sink.mode != GradientSink::overwrite),
        scale(sink.mode == GradientSink::descend ? -sink.state->lr : 1) {}

  Matrix weight;
  Matrix bias;
  bool keep;
  float scale;
};

}  // namespace ddp
