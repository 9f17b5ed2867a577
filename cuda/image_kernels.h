// The ways into the kernels of convolutional networks.
#pragma once

#include "cuda/conv_fusion.h"
#include "cuda/convolver.h"
#include "cuda/norm_fusion.h"

namespace ddp::cuda {

struct GpuLoops;

void run_tuned(const GpuLoops& on, const FusedNorm& op);
void run_tuned(const GpuLoops& on, const FusedNormBackward& op);

void run_tuned(const GpuLoops& on, const DirectConv& op);
void run_tuned(const GpuLoops& on, const DirectConvBackward& op);

// These take at least one image, and leave out the bias. Only a stem needs the convolver.
void run_reshaped(const GpuLoops& on, Convolver* convolver, const Conv& op);
void run_reshaped(const GpuLoops& on, Convolver* convolver, const ConvBackward& op);
void run_tuned(const GpuLoops& on, const GatherUnfolded& op);

}  // namespace ddp::cuda
