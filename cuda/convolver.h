#pragma once

#include "cuda/runtime.h"
#include "engine/ops/gpu.h"

namespace ddp::cuda {

// Convolutions of at least one image, without their bias. The build links cudnn.cpp or a stub.
class Convolver {
 public:
  virtual ~Convolver() = default;
  virtual void convolve(const Conv& op) = 0;
  virtual void convolve(const ConvBackward& op) = 0;
};

// Both throw, with the fix, where cuDNN is missing. The first returns its version and file.
std::string require_cudnn();
std::unique_ptr<Convolver> make_convolver(const Stream& stream, Precision precision,
                                          bool is_reproducible);

}  // namespace ddp::cuda
