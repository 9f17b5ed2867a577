#pragma once

#include "engine/train/task.h"
#include "engine/train/verifier.h"

namespace ddp {

// A rank's backend, and the model in its memory. All ranks make their calls to it together.
class Device {
 public:
  // Chooses between CPU and GPU, and makes a model for rank 0's part of a global batch.
  Device(World& world, const Options& options, const Task& task, int global_batch_size);

  // The device and its threads, in words.
  std::string summary() const;

  // Prints every rank's host and summary.
  void announce() const;

  Replica replica() { return {world_, *backend_, *model_, is_reproducible_}; }
  Machine machine() const;

  // What all-reduces this device's gradients.
  Communicator& connect();

 private:
  World& world_;
  bool reference_;
  bool is_reproducible_;
  bool scatters_;
  std::optional<size_t> bucket_floats_;
  int threads_ = 1;
  std::shared_ptr<Backend> backend_;
  std::unique_ptr<Model> model_;
  std::unique_ptr<Communicator> on_host_;
};

}  // namespace ddp
