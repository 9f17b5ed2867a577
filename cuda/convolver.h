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

// Both throw, with the fix, where cuDNN is missing. The first returns its version and file.
std::string require_cudnn();
std::unique_ptr<Convolver> make_convolver(const Stream& stream, Precision precision);

}  // namespace ddp::cuda
