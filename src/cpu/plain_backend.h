#pragma once

#include "cpu/plain_image_ops.h"
#include "nn/arithmetic.h"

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
  ImageOps& image_ops() override { return image_ops_; }

  void gather(const Batch& batch, Matrix x, int32_t* labels) override;
  void linear_forward(const LinearParams& layer, Matrix x, Matrix y) override;
  void linear_backward(const LinearParams& layer, Matrix x, Matrix y, Matrix dy, Matrix dx,
                       GradientSink sink) override;
  void dropout(const Dropout& dropout, const Batch& batch, Matrix x) override;
  void loss_backward(Criterion criterion, Matrix logits, const int32_t* labels, float scale,
                     Matrix dlogits, float* loss) override;
  void score(Criterion criterion, Matrix logits, const int32_t* labels, Score* total) override;
  void clip(float* gradients, std::size_t size, float max_norm) override;
  void update(const UpdateRule& rule, const UpdateArrays& arrays, const StepState* state) override;
  void advance(const Schedule& schedule, StepState* state, int samples, float* loss) override;

 private:
  PlainImageOps image_ops_;
};

}  // namespace ddp
