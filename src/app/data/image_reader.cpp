#include "app/data/image_reader.h"

#include <ctime>

#include "engine/core/log.h"
#include "engine/core/stopwatch.h"

namespace ddp {

// Unlike a stopwatch, it stands still while another thread has the core.
static double seconds_of_this_thread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

Image ImageReader::read(int sample, int64_t step) {
  const double start = seconds_of_this_thread();
  const auto draws = [&](Purpose purpose) {
    return Draws(Random(augmentation_.seed, purpose, step), int64_t{sample} << 32);
  };
  const auto choose = [&](int height, int width) {
    return augmentation_.crop ? augmentation_.crop->box(height, width, draws(Purpose::resized_crop))
                              : Box{0, 0, height, width};
  };
  Image image;
  if (data_.files.entries) {
    image = decode(sample, choose);
  } else {
    image = data_.copy_of_image(sample);
    const auto box =
        augmentation_.crop ? std::optional(choose(data_.height, data_.width)) : std::nullopt;
    if (data_.is_streamed) image = preprocessed(std::move(image), data_.preprocessing, box);
  }
  if (augmentation_.color_jitter != 0)
    jitter_colours(image, augmentation_.color_jitter, draws(Purpose::jitter));
  core_seconds_ += seconds_of_this_thread() - start;
  ++images_;
  return image;
}

Image ImageReader::decode(int sample, const ChoosePart& choose) {
  const Preprocessing& to = data_.preprocessing;
  const bool crops = augmentation_.crop.has_value();
  const std::string name = data_.files.shown(sample);
  const Stopwatch reading;
  const Bytes bytes = data_.files.read(sample);
  reading_seconds_ += reading.seconds();

  const Stopwatch decoding;
  const bool needs_only_part = to.any_size && to.channels == 3 && (crops || !to.is_plain_squash());
  Raster raster = decode_image(bytes.view, name, needs_only_part ? choose : nullptr);
  Image image;
  if (raster.part) {
    image = preprocessed(raster, to, crops);
  } else {
    const int full_scale = to.full_scale != 0 ? to.full_scale : 255;
    if (raster.full_scale() > full_scale && !warned_of_depth_.test_and_set()) {
      note("warning: values above {} become 255, as in {}", full_scale, name);
    }
    image = to_image(std::move(raster), full_scale);
    if (image.channels > to.channels && !warned_of_colour_.test_and_set()) {
      note("warning: images in colour, such as {}, are made grey, as the model takes them", name);
    }
    if (!to.any_size && (image.height != to.height || image.width != to.width)) {
      throw bad_input(
          "{} is {}x{} and the others are {}x{}. Resize it, or start again with an --image-size.",
          name, image.height, image.width, to.height, to.width);
    }
    const auto box = crops ? std::optional(choose(image.height, image.width)) : std::nullopt;
    image = preprocessed(std::move(image), to, box);
  }
  decoding_seconds_ += decoding.seconds();
  return image;
}

}  // namespace ddp
