// An IDX file is two zero bytes, the element type, the number of dimensions, each dimension as four
// big-endian bytes, and then the big-endian elements.
#include "data/idx.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

#include "data/unpack.h"
#include "util/memory.h"

namespace ddp {
namespace {

enum IdxType { kUnsignedByte = 8, kByte = 9, kShort = 11, kInt = 12, kFloat = 13, kDouble = 14 };

uint64_t big_endian(std::string_view bytes) {
  uint64_t bits = 0;
  for (const char byte : bytes) bits = bits << 8 | static_cast<uint8_t>(byte);
  return bits;
}

class IdxArray {
 public:
  // `role` is what it holds, and its dimensions are from `fewest` to `most`.
  IdxArray(const fs::path& path, const char* role, int fewest, int most) {
    const auto check_header = [&](std::string_view head, double available) {
      read_header(path, head, role, fewest, most);
      if (available < promised_) throw wrong_size(path, role, available);
      require_memory(promised_, path);
      return header_size() + promised_;
    };
    bytes_ = read_unpacked(path, check_header);
    read_header(path, bytes_.view, role, fewest, most);
    bytes_.view.remove_prefix(header_size());
    const auto held = static_cast<double>(bytes_.view.size());
    if (held != promised_) throw wrong_size(path, role, held);
  }

  const std::vector<int>& shape() const { return shape_; }
  bool holds_bytes() const { return type_ == kUnsignedByte; }
  std::shared_ptr<const uint8_t> bytes() const {
    return {bytes_.owner, reinterpret_cast<const uint8_t*>(bytes_.view.data())};
  }

  double operator[](size_t i) const {
    const uint64_t bits = big_endian(bytes_.view.substr(i * width_, width_));
    if (type_ == kDouble) return std::bit_cast<double>(bits);
    if (type_ == kFloat) return std::bit_cast<float>(static_cast<uint32_t>(bits));
    const bool negative = type_ != kUnsignedByte && bits >> (8 * width_ - 1) != 0;
    return static_cast<double>(bits) - (negative ? std::ldexp(1, 8 * width_) : 0);
  }

 private:
  int header_size() const { return 4 + 4 * static_cast<int>(shape_.size()); }

  void read_header(const fs::path& path, std::string_view head, const char* role, int fewest,
                   int most) {
    if (head.empty()) throw bad_file(path, "is empty");
    if (is_web_page(head)) throw bad_file(path, "is a web page, not an IDX file");
    if (head.size() < 4 || head[0] != 0 || head[1] != 0) throw bad_file(path, "is not an IDX file");
    const std::map<int, int> widths{{kUnsignedByte, 1}, {kByte, 1},  {kShort, 2},
                                    {kInt, 4},          {kFloat, 4}, {kDouble, 8}};
    type_ = static_cast<uint8_t>(head[2]);
    if (!widths.contains(type_))
      throw bad_file(path, fmt::format("has the unknown IDX type {:#04x}", type_));
    promised_ = width_ = widths.at(type_);
    shape_.resize(static_cast<uint8_t>(head[3]));
    if (std::ssize(shape_) < fewest || std::ssize(shape_) > most) {
      throw bad_file(path, fmt::format("does not hold {}: its number of dimensions is {}", role,
                                       shape_.size()));
    }
    if (std::ssize(head) < header_size()) throw bad_file(path, "is cut short within its header");
    for (size_t i = 0; i < shape_.size(); ++i) {
      const uint64_t extent = big_endian(head.substr(4 + 4 * i, 4));
      if (extent == 0) throw bad_file(path, fmt::format("holds no {}", role));
      if (extent > INT_MAX) throw bad_file(path, fmt::format("has a dimension of {}", extent));
      promised_ *= shape_[i] = static_cast<int>(extent);
    }
  }

  Error wrong_size(const fs::path& path, const char* role, double held) const {
    return bad_file(
        path,
        fmt::format("is {}: its header promises {:.0f} bytes of {}, and {:.0f} follow at most",
                    held < promised_ ? "cut short" : "too long", promised_, role, held));
  }

  Bytes bytes_;
  int type_ = 0;
  int width_ = 0;
  std::vector<int> shape_;
  double promised_ = 0;  // a double cannot overflow
};

std::vector<int32_t> read_labels(const fs::path& path) {
  const IdxArray array(path, "labels", 1, 2);
  if (array.shape().size() == 2 && array.shape()[1] != 1) {
    throw bad_input(
        "{} has {} numbers for each image. Save one label an image, as a class's number.",
        path.string(), array.shape()[1]);
  }
  std::vector<int32_t> labels(array.shape()[0]);
  for (size_t i = 0; i < labels.size(); ++i) {
    const double label = array[i];
    if (!(label >= 0 && label < kMostClasses && label == std::floor(label))) {
      throw bad_input("{} has the label {:g}. Number the classes from 0 to at most {}.",
                      path.string(), label, kMostClasses - 1);
    }
    labels[i] = static_cast<int32_t>(label);
  }
  return labels;
}

// Returns whether the channels come last in the file.
bool take_shape(Dataset& data, const std::vector<int>& shape, const fs::path& path) {
  double features = 1;
  for (size_t i = 1; i < shape.size(); ++i) features *= shape[i];
  if (features > kMostFeatures) {
    throw bad_input("{} has images of more than {} pixels. Scale them down.", path.string(),
                    kMostFeatures);
  }
  if (shape.size() == 2) {
    const auto side = static_cast<int>(std::sqrt(features));
    data.height = side * side == shape[1] ? side : 1;
    data.width = shape[1] / data.height;
    return false;
  }
  const bool last = shape.size() == 4 && shape[3] <= shape[1];
  const size_t first_side = shape.size() == 4 && !last ? 2 : 1;
  data.height = shape[first_side];
  data.width = shape[first_side + 1];
  data.channels = static_cast<int>(features) / data.height / data.width;
  return last && data.channels > 1;
}

}  // namespace

Dataset read_idx(const fs::path& images, const fs::path& labels) {
  const IdxArray array(images, "images", 2, 4);
  Dataset data;
  const bool channels_last = take_shape(data, array.shape(), images);
  data.set_labels(read_labels(labels));
  if (data.count != array.shape()[0]) {
    throw bad_file(labels, fmt::format("has {} labels for the {} images of {}", data.count,
                                       array.shape()[0], images.filename().string()));
  }
  if (array.holds_bytes() && !channels_last) {
    data.pixels = array.bytes();
    return data;
  }

  PixelBuffer pixels(data.pixel_count());
  const size_t area = static_cast<size_t>(data.height) * data.width;
  for (size_t first = 0; first < data.pixel_count(); first += data.features()) {
    try {
      for (size_t i = 0; i < area * data.channels; ++i) {
        pixels.add(array[first + (channels_last ? i % area * data.channels + i / area : i)]);
      }
    } catch (const Error& error) {
      throw bad_input("{}: image {} has {}.", images.string(), first / data.features(),
                      error.what());
    }
  }
  pixels.give_to(data);
  return data;
}

}  // namespace ddp
