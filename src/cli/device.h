#pragma once

#include "cli/options.h"

namespace ddp {

// A rank's backend, and the model in its memory. All ranks make their calls to it together.
class Device {
 public:
  // Chooses between CPU and GPU, makes room for rank 0's share of a slice, and prints every rank's
  // host, device and threads.
  Device(World& world, const Options& options, const ModelSpec& spec, int slice);

  Replica replica() { return {world_, *backend_, *model_}; }

  // What sums this device's gradients.
  Communicator& connect();

 private:
  World& world_;
  bool reference_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Model> model_;
  std::unique_ptr<Communicator> on_host_;
};

}  // namespace ddp
