#include "app/util/wording.h"

namespace ddp {

Wording flag_wording() {
  using namespace advice;
  return {
      // Memory and GPUs
      {kSmallerBatch, "Lower --batch_size."},
      {kSmallerFeed, "Lower --global-batch-size or --image-size."},
      {kSmallerDataSet, "That is for the data set: add --stream, or use a smaller one."},
      {kDebugCudnn, "{}; a lower --batch_size may help."},
      {kUseFp32, "Use --precision fp32."},

      // Layers

      // Launchers and the network

      // Training
  };
}

}  // namespace ddp
