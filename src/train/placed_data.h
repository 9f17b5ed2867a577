#pragma once

#include "data/dataset.h"
#include "recipe.h"

namespace ddp {

// A data set in backend memory, with the order in which to take it.
class PlacedData {
 public:
  PlacedData(Backend& backend, const Dataset& data, const ModelDescription& description);

  // Gives up `count` of the whole set's samples, which the seed picks, and returns them.
  PlacedData split_off(int count, uint64_t seed);

  // A permutation of 0 to samples().count - 1.
  void set_order(std::vector<int32_t> order);
  const Samples& samples() const { return samples_; }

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
