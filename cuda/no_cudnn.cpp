// Takes the place of cudnn.cpp where the build finds no cudnn.h.
#include "cuda/convolver.h"
#include "util/error.h"

namespace ddp::cuda {

std::unique_ptr<Convolver> make_convolver(Backend& /*backend*/, const Stream& /*stream*/,
                                          Precision /*precision*/) {
  throw bad_input(
      "this build has no cuDNN, which cnn and resnet18 need on a GPU. Install it or set "
      "CUDNN_HOME, "
      "and run make again; or add --device cpu.");
}

}  // namespace ddp::cuda
