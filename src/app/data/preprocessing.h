// From an image of any size to a model's input, in Pillow's arithmetic and timm's geometry.
#pragma once

#include "app/data/codecs/raster.h"

namespace ddp {

struct Preprocessing {
  int channels = 0;
  int height = 0;
  int width = 0;
  double crop_pct = 0;  // the part of the short side that the centre crop keeps; 0 squashes
  bool is_bicubic = false;
  int full_scale = 0;     // of images with more than 8 bits: the value that becomes 255
  bool any_size = false;  // if not, an image of another size is an error

  int features() const { return channels * height * width; }

  // If so, resized() of image.h is used: the checksums in checkpoints depend on its rounding.
  bool is_plain_squash() const { return crop_pct == 0 && !is_bicubic; }
};

// Along one axis, the weights of the input pixels from `first` on that make one output pixel.
struct FilterTaps {
  int first = 0;
  std::vector<double> weights;

  // Computes them for the output pixel `index`, where `extent` pixels are scaled to `scaled`.
  void place(int extent, int64_t scaled, int64_t index, bool is_bicubic);
};

// A `box` is resized as it is. Without one, the image is squashed, or resized and cropped.
Image preprocessed(Image image, const Preprocessing& to, std::optional<Box> box = {});

// The same in three channels, for an opaque and upright raster's `part`.
Image preprocessed(const Raster& raster, const Preprocessing& to, bool is_box);

}  // namespace ddp
