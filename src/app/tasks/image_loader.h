#pragma once

#include "app/data/dataset.h"
#include "app/settings/settings.h"
#include "engine/train/task.h"

namespace ddp {

// Keeps all of a data set's images in backend memory, as bytes.
class ImageLoader : public Loader {
 public:
  ImageLoader(Backend& backend, const Dataset& data, const ModelDescription& description);

  // Of some of the whole set's samples, which stay where they are.
  std::unique_ptr<Loader> part(std::vector<int32_t> members) const;

  const Samples& samples() const override { return samples_; }
  void shuffle(uint64_t seed, int64_t epoch) override;

 protected:
  // A permutation of 0 to count() - 1.
  virtual void set_order(std::vector<int32_t> order);

  // With all but the pixels.
  ImageLoader(Backend& backend, const Dataset& data, const ModelDescription& description,
              std::vector<int32_t> members);

  std::vector<int32_t> members_;  // by their numbers in the file
  Samples samples_;

 private:
  void take(std::vector<int32_t> members);

  Backend& backend_;
  std::shared_ptr<const void> pixels_;
  std::shared_ptr<const void> labels_;
  std::shared_ptr<Affine> affine_;
  std::shared_ptr<int32_t> order_;
};

}  // namespace ddp
