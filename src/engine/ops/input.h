// From a data set's bytes to the model's input.
#pragma once

#include "engine/core/random.h"
#include "engine/ops/signature.h"

namespace ddp {

struct ImageShape {
  int channels = 0;
  int height = 0;
  int width = 0;
};

// torchvision's RandomCrop(size, padding=4) and RandomHorizontalFlip.
struct Augment {
  bool crop = false;
  bool flip = false;
  uint64_t seed = 0;
};

// Normalises the micro-batch's images, whose bytes are in PyTorch's order. A crop and a flip are a
// function of seed, step and sample, so the rank that takes it changes neither.
struct Gather {
  MicroBatch batch{};
  ImageShape image;
  Augment augment{};
  Tensor x;                  // images; or flattened, (count, features)
  Tensor labels;             // (count, 1)
  bool is_reversed = false;  // it takes the global batch from the last sample to the first

  void declare(Signature& op) {
    op.reads(batch).writes(x, labels).includes(x.rank == 2, "Flatten");
  }
  template <class Loops>
  void run(Loops& on) const {
    on.rows(x.count() * image.channels * image.height, image.width, *this);
  }

  DDP_ANYWHERE MicroBatch samples() const {
    MicroBatch own = batch;
    own.first = is_reversed ? batch.global_size - 1 - batch.first : batch.first;
    own.stride = is_reversed ? -batch.stride : batch.stride;
    return own;
  }

  // A sample's bytes, and how they are moved.
  struct View {
    const uint8_t* bytes;
    int down, right;
    bool is_flipped;
  };
  DDP_ANYWHERE View view_of(int n) const {
    constexpr int kPad = 4;  // of black
    const MicroBatch own = samples();
    const Random random(augment.seed, Purpose::augment, batch.state->step);
    const uint64_t draw = 3 * own.sample(n);
    const auto shift = [&](int i) {
      return augment.crop ? random.below(draw + i, 2 * kPad + 1) - kPad : 0;
    };
    return {own.input(n), shift(0), shift(1), is_flipped(own, n)};
  }

  DDP_ANYWHERE float value_at(const View& view, Affine affine, int channel, int y, int col) const {
    const int from_y = y + view.down;
    const int from_x = (view.is_flipped ? image.width - 1 - col : col) + view.right;
    const bool inside = from_y >= 0 && from_y < image.height && from_x >= 0 && from_x < image.width;
    const uint8_t byte =
        inside ? view.bytes[(channel * image.height + from_y) * image.width + from_x] : 0;
    return byte * affine.scale + affine.shift;
  }

  template <class Lanes>
  DDP_ANYWHERE void row(int line, Lanes lanes) const {
    const auto [channels, height, width] = image;
    const int n = line / height / channels;
    const int channel = line / height % channels;
    const int y = line % height;
    const View view = view_of(n);
    const Affine affine = batch.samples.affine[channel];
    float* to = x.rank == 2 ? x[n] + (channel * height + y) * width : x.pixel(n, y, 0) + channel;
    for (int col = lanes.first; col < width; col += lanes.count)
      to[x.rank == 2 ? col : col * channels] = value_at(view, affine, channel, y, col);
    if (channel + y + lanes.first == 0) labels.as<int32_t>()[n] = samples().label(n);
  }

  DDP_ANYWHERE bool is_flipped(const MicroBatch& own, int n) const {
    const Random random(augment.seed, Purpose::augment, batch.state->step);
    return augment.flip && random.below(3 * own.sample(n) + 2, 2) == 1;
  }

  // Whether a tuned form need only convert the bytes in the order in which they lie.
  bool is_flat_and_grey() const {
    return x.rank == 2 && image.channels == 1 && !augment.crop && !augment.flip && !is_reversed;
  }
};

// A row for each image, in PyTorch's order: channel, row, column.
struct Flatten {
  Tensor images, rows;

  void declare(Signature& op) { op.reads(images).writes(rows).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(images, *this);
  }

  DDP_ANYWHERE int column_of(int r, int c) const { return c * images.area() + r % images.area(); }
  DDP_ANYWHERE void element(int r, int c) const {
    rows.set(r / images.area(), column_of(r, c), images.at(r, c));
  }
};

struct FlattenBackward : Flatten {
  void declare(Signature& op) { op.reads(rows).writes(images).takes(Signature::kAnyType); }
  template <class Loops>
  void run(Loops& on) const {
    on.elements(images, *this);
  }
  DDP_ANYWHERE void element(int r, int c) const {
    images.set(r, c, rows.at(r / images.area(), column_of(r, c)));
  }
};

using InputOps = std::tuple<Gather, Flatten, FlattenBackward>;

}  // namespace ddp
