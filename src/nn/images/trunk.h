#pragma once

#include <array>

#include "nn/images/layers.h"

namespace ddp {

// The part of a model that works on images: from a batch's pixels to a row of features for each
// sample. With no layers, it only normalises, augments and flattens.
class Trunk {
 public:
  // `define` adds the layers.
  Trunk(const LayerPlace& place, Augment augment, const std::function<void(Trunk&)>& define);

  template <class Layer, class... Arguments>
  void add(Arguments&&... arguments) {
    const size_t first_gradient = place_.arrays.layout.size();
    stages_.push_back(
        {std::make_unique<Layer>(place_.after(output()), arguments...), first_gradient});
  }

  ImageShape output() const {
    return stages_.empty() ? place_.input : stages_.back().layer->output();
  }

  void forward(const Batch& batch, bool training, Matrix features, int32_t* labels);

  // `finished` is told after each layer from which offset on the gradients are.
  void backward(Matrix dfeatures, bool accumulate, const std::function<void(size_t)>& finished);

 private:
  struct Stage {
    std::unique_ptr<ImageLayer> layer;
    size_t first_gradient;
  };

  LayerPlace place_;
  Augment augment_;
  std::shared_ptr<float> input_;
  std::vector<Stage> stages_;
  std::array<std::shared_ptr<float>, 2> rooms_;  // gradients go back and forth between these
};

}  // namespace ddp
