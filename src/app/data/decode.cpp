#include "app/data/decode.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "app/data/bad_files.h"
#include "app/data/codecs/raster.h"
#include "app/data/image_reader.h"
#include "app/util/parallel.h"
#include "engine/core/memory.h"

namespace ddp {
namespace {

// What all images are brought to. It starts low, and decoding starts again where one needs more.
struct Depth {
  int channels;
  int full_scale;
};

struct OtherSize {
  Error error;
};

class FileDecoder {
 public:
  FileDecoder(Contents& contents, const ReadOptions& options)
      : contents_(contents), options_(options) {
    for (const SampleList* split : contents.splits()) {
      for (const File& file : split->files) files_.push_back(&file);
    }
    std::vector<std::pair<std::vector<int64_t>, size_t>> places;
    for (size_t i = 0; i < files_.size(); ++i) places.emplace_back(files_[i]->reading_order(), i);
    std::ranges::sort(places);
    for (const auto& [place, i] : places) order_.push_back(i);
  }

  std::optional<int> run() {
    find_size();
    for (Depth depth{options_.channels == 3 ? 3 : 1, options_.full_scale};;) {
      if (!fits_in_memory(contents_, int64_t{depth.channels} * size_[0] * size_[1]))
        return std::nullopt;
      try {
        decode_all(depth);
        return depth.full_scale;
      } catch (const Depth& needed) {
        depth = needed;
      } catch (const OtherSize& other) {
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
    for (size_t turn = 0; size_.empty() && turn < order_.size(); ++turn) {
      first_ = files_[order_[turn]];
      bad.attempt(order_[turn], [&] {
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
    std::vector<uint8_t*> places;
    for (SampleList* split : contents_.splits()) {
      Dataset& set = split->set;
      set.pixels = nullptr;
      std::tie(set.channels, set.height, set.width) = std::tie(channels, size_[0], size_[1]);
      uint8_t* pixels = set.allocate_pixels();
      for (size_t i = 0; i < split->files.size(); ++i)
        places.push_back(pixels + i * set.features());
    }
    return places;
  }

  void decode_all(const Depth depth) {
    const std::vector<uint8_t*> places = allocate(depth.channels);
    FileReader reader;
    BadFiles bad;
    std::mutex mutex;
    size_t turn = 0;
    in_parallel(files_.size(), [&](size_t /*any*/) {
      std::unique_lock lock(mutex);  // an archive's members are read in turn
      const size_t i = order_[turn++];
      const File& file = *files_[i];
      bad.attempt(i, [&] {
        if (!file.is_member()) lock.unlock();
        const Bytes bytes = reader.read(file);
        if (lock) lock.unlock();
        std::ranges::copy(decode(bytes, file, depth).pixels, places[i]);
      });
    });
    bad.throw_if_any();

    contents_.was_read_otherwise |= has_late_exif_ || depth.full_scale > 255;
    std::vector<std::string>& remarks = contents_.remarks;
    if (depth.full_scale != 0 && depth.full_scale != 255) {
      remarks.push_back(fmt::format(
          "images of more than 8 bits were all scaled alike: {} became 255", depth.full_scale));
    }
    if (is_clipped_) {
      remarks.push_back(fmt::format(
          "warning: values above {}, the most that the model was trained with, became 255",
          depth.full_scale));
    }
    if (is_greyed_)
      remarks.emplace_back("images in colour were made grey, as the model takes them");
  }

  Image decode(const Bytes& bytes, const File& file, const Depth& depth) {
    const Preprocessing to = options_.preprocessing(depth.channels, size_[0], size_[1]);
    Raster raster = decode_image(bytes.view, file.shown());
    if (raster.has_late_exif) has_late_exif_ = true;
    if (const int scale = raster.full_scale(); scale > depth.full_scale) {
      if (options_.full_scale == 0) throw Depth{depth.channels, scale};
      is_clipped_ = true;
    }
    Image image = to_image(std::move(raster), depth.full_scale);
    if (image.channels > depth.channels) {
      if (options_.channels != 1) throw Depth{image.channels, depth.full_scale};
      is_greyed_ = true;
    }
    try {
      if (first_ != nullptr)
        require_one_size(file.shown(), image, first_->shown(), to.height, to.width);
    } catch (const Error& error) {
      throw OtherSize{error};
    }
    return preprocessed(std::move(image), to);
  }

  Contents& contents_;
  const ReadOptions& options_;
  std::vector<const File*> files_;  // of all splits
  std::vector<size_t> order_;       // in which they are read
  std::vector<int> size_;
  const File* first_ = nullptr;  // that gave the size, if one did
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
    const Image image{data.channels, data.height, data.width, {data.image(i), data.image(i + 1)}};
    std::ranges::copy(preprocessed(image, to).pixels, pixels + i * result.features());
  });
  return result;
}

}  // namespace ddp
