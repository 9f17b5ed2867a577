// Takes the place of cudnn.cpp where the build finds no cudnn.h.
#include "cuda/convolver.h"
#include "engine/core/error.h"

namespace ddp::cuda {

std::string require_cudnn() { throw bad_input("").with(advice::kNoCudnn); }

std::unique_ptr<Convolver> make_convolver(const Stream& /*stream*/, Precision /*precision*/,
                                          bool /*is_reproducible*/) {
  require_cudnn();
  return nullptr;
}

}  // namespace ddp::cuda
