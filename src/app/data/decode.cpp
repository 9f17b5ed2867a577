#include "app/data/decode.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "app/data/bad_files.h"
#include "app/data/codecs/raster.h"
#include "app/data/image_reader.h"
#include "app/util/data_memory.h"
#include "app/util/parallel.h"
#include "engine/train/sampler.h"

namespace ddp {
namespace {

// What all images are converted to. Decoding starts with the smallest format. An image that needs
// more throws its own, and decoding starts again with that.
struct PixelFormat {
  int channels;
  int full_scale;
};

// Ends the decoding at once, where an Error would be collected for each further file.
struct SizeMismatch {
  Error error;
};

class FileDecoder {
 public:
  FileDecoder(Contents& contents, const ReadOptions& options)
      : contents_(contents), options_(options) {
    for (const SampleList* split : contents.splits()) {
      for (const File& file : split->files) files_.push_back(&file);
    }
    order_ = in_reading_order(file_order(static_cast<int>(files_.size())),
                              [&](int32_t i) -> const File& { return *files_[i]; });
  }

  std::optional<int> run() {
    find_size();
    for (PixelFormat format{options_.channels == 3 ? 3 : 1, options_.full_scale};;) {
      if (!fits_in_memory(contents_, int64_t{format.channels} * size_[0] * size_[1]))
        return std::nullopt;
      try {
        decode_all(format);
        return format.full_scale;
      } catch (const PixelFormat& needed) {
        format = needed;
      } catch (const SizeMismatch& other) {
        throw other.error;
      }
    }
  }

 private:
  // Without --image-size, that of the first image that can be decoded.
  void find_size() {
    size_ = options_.image_size;
    FileReader reader;
    BadFiles bad;
    for (size_t next = 0; size_.empty() && next < order_.size(); ++next) {
      first_ = files_[order_[next]];
      bad.attempt(order_[next], [&] {
        const Image image = to_image(decode_image(reader.read(*first_).view, first_->shown()), 255);
        size_ = {image.height, image.width};
      });
    }
    if (size_.empty()) bad.throw_if_any();
    if (first_ != nullptr)
      require_one_size("", {1, size_[0], size_[1]}, first_->shown(), size_[0], size_[1]);
  }

  // Returns where each file's pixels go.
  std::vector<uint8_t*> allocate(int channels) {
    std::vector<uint8_t*> destinations;
    for (SampleList* split : contents_.splits()) {
      Dataset& set = split->set;
      set.pixels = nullptr;
      std::tie(set.channels, set.height, set.width) = std::tie(channels, size_[0], size_[1]);
      uint8_t* pixels = set.allocate_pixels();
      for (size_t i = 0; i < split->files.size(); ++i)
        destinations.push_back(pixels + i * set.features());
    }
    return destinations;
  }

  void decode_all(const PixelFormat format) {
    const std::vector<uint8_t*> destinations = allocate(format.channels);
    FileReader reader;
    BadFiles bad;
    std::mutex mutex;
    size_t next = 0;
    in_parallel(files_.size(), [&](size_t /*any*/) {
      std::unique_lock lock(mutex);  // an archive's members are read in turn
      const size_t i = order_[next++];
      const File& file = *files_[i];
      bad.attempt(i, [&] {
        if (!file.is_member()) lock.unlock();
        const Bytes bytes = reader.read(file);
        if (lock) lock.unlock();
        std::ranges::copy(decode(bytes, file, format).pixels, destinations[i]);
      });
    });
    bad.throw_if_any();

    contents_.was_read_otherwise |= has_late_exif_ || format.full_scale > 255;
    if (format.full_scale != 0 && format.full_scale != 255)
      contents_.remark("images of more than 8 bits were all scaled alike: {} became 255",
                       format.full_scale);
    if (is_clipped_)
      contents_.remark(
          "warning: values above {}, the most that the model was trained with, became 255",
          format.full_scale);
    if (is_greyed_) contents_.remark("images in colour were made grey, as the model takes them");
  }

  Image decode(const Bytes& bytes, const File& file, const PixelFormat& format) {
    const Preprocessing to = options_.preprocessing(format.channels, size_[0], size_[1]);
    Raster raster = decode_image(bytes.view, file.shown());
    if (raster.has_late_exif) has_late_exif_ = true;
    if (const int scale = raster.full_scale(); scale > format.full_scale) {
      if (options_.full_scale == 0) throw PixelFormat{format.channels, scale};
      is_clipped_ = true;
    }
    Image image = to_image(std::move(raster), format.full_scale);
    if (image.channels > format.channels) {
      if (options_.channels != 1) throw PixelFormat{image.channels, format.full_scale};
      is_greyed_ = true;
    }
    try {
      if (first_ != nullptr)
        require_one_size(file.shown(), image, first_->shown(), to.height, to.width);
    } catch (const Error& error) {
      throw SizeMismatch{error};
    }
    return preprocessed(std::move(image), to);
  }

  Contents& contents_;
  const ReadOptions& options_;
  std::vector<const File*> files_;  // of all splits
  std::vector<int32_t> order_;      // in which they are read
  std::vector<int> size_;
  const File* first_ = nullptr;  // the file that gave `size_`; null with --image-size
  std::atomic<bool> has_late_exif_ = false;
  std::atomic<bool> is_clipped_ = false;
  std::atomic<bool> is_greyed_ = false;
};

}  // namespace

bool fits_in_memory(Contents& contents, int64_t features) {
  double images = 0;
  for (const SampleList* split : contents.splits()) images += split->set.count;
  return images * static_cast<double>(features) <= memory_limit() / 2;
}

void check_files(const Splits& data) {
  BadFiles bad;
  size_t before = 0;
  for (const Dataset* part : {&data.train, &data.validation, &data.test}) {
    ImageReader reader(*part);
    in_parallel(part->count, [&](size_t i) {
      bad.attempt(before + i, [&] { reader.read(static_cast<int>(i)); });
    });
    before += part->count;
  }
  bad.throw_if_any();
}

std::optional<int> decode_files(Contents& contents, const ReadOptions& options) {
  return FileDecoder(contents, options).run();
}

Dataset converted(const Dataset& data, const Preprocessing& to) {
  Dataset result = data;
  std::tie(result.channels, result.height, result.width) =
      std::tie(to.channels, to.height, to.width);
  uint8_t* pixels = result.allocate_pixels();
  in_parallel(data.count, [&](size_t i) {
    std::ranges::copy(preprocessed(data.copy_of_image(i), to).pixels,
                      pixels + i * result.features());
  });
  return result;
}

}  // namespace ddp
