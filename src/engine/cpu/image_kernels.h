// The part of the fast backend for images: gathering, convolutions, batch norm and pooling.
#pragma once

#include "engine/cpu/token_kernels.h"

namespace ddp {

std::unique_ptr<Kernels> make_image_kernels(Backend& memory, ThreadPool& pool,
                                            TokenKernels& products, bool is_reproducible);

}  // namespace ddp
