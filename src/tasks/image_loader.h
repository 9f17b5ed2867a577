#pragma once

#include "tasks/task.h"

namespace ddp {

// Keeps all of a data set's images in backend memory, as bytes.
class ImageLoader final : public Loader {
 public:
  ImageLoader(Backend& backend, const Dataset& data, const ModelDescription& description);

  // Gives up `count` of the whole set's samples, which the seed picks, and returns them.
  std::unique_ptr<Loader> split_off(int count, uint64_t seed);

  const Samples& samples() const override { return samples_; }
  void set_order(std::vector<int32_t> order) override;

 private:
  void take(std::vector<int32_t> members);

  Backend& backend_;
  std::shared_ptr<const void> pixels_;
  std::shared_ptr<const void> labels_;
  std::shared_ptr<Affine> affine_;
  std::vector<int32_t> members_;  // by their numbers in the file
  std::shared_ptr<int32_t> order_;
  Samples samples_;
};

}  // namespace ddp
