#pragma once

#include "cuda/runtime.h"
#include "nn/gpu.h"
#include "nn/images/ops.h"

namespace ddp::cuda {

// Convolutions of at least one image, without their bias. The build links cudnn.cpp or a stub.
class Convolver {
 public:
  virtual ~Convolver() = default;
  virtual void forward(const ConvParams& layer, Images x, Images y) = 0;
  virtual void backward(const ConvParams& layer, Images x, Images dy, Images dx,
                        bool accumulate) = 0;
};

// Throws, with the cure, where cuDNN is missing.
std::unique_ptr<Convolver> make_convolver(Backend& backend, const Stream& stream,
                                          Precision precision);

}  // namespace ddp::cuda
