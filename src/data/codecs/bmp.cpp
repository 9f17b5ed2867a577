// A BMP file is 14 bytes, a header that starts with its own size, perhaps masks or a palette, and
// rows that are padded to four bytes, the lowest first. Its numbers are little-endian.
#include <algorithm>
#include <array>

#include "data/codecs/raster.h"
#include "util/error.h"

namespace ddp {
namespace {

class Bmp {
 public:
  explicit Bmp(std::string_view file) : file_(file) {
    const size_t header = number(14, 4);
    const bool is_os2 = header == 12;
    if (!is_os2 && (header < 40 || header > 124)) throw bad_input("its BMP header is unknown");
    const int64_t rows = is_os2 ? int64_t{number(20, 2)} : static_cast<int32_t>(number(22, 4));
    is_top_down_ = rows < 0;
    height_ = std::abs(rows);
    width_ = number(18, is_os2 ? 2 : 4);
    bits_ = number(is_os2 ? 24 : 28, 2);
    compression_ = is_os2 ? kPlain : number(30, 4);
    if (std::ranges::count(std::array{1U, 4U, 8U, 16U, 24U, 32U}, bits_) == 0 ||
        compression_ > kMasks || (has_runs() && bits_ > 8)) {
      throw bad_input("it has {} bits a pixel and the compression {}", bits_, compression_);
    }
    start_ = number(10, 4);
    palette_ = 14 + header;
    colour_bytes_ = is_os2 ? 3 : 4;
    if (bits_ <= 8) colours_ = is_os2 || number(46, 4) == 0 ? 1U << bits_ : number(46, 4);
    // Some writers leave the palette out of the count.
    if (start_ == 0 || start_ == palette_) start_ = palette_ + colour_bytes_ * colours_;

    masks_ = bits_ == 16 ? Masks{0x7c00, 0x3e0, 0x1f, 0} : Masks{0xff0000, 0xff00, 0xff, 0};
    if (compression_ == kMasks && bits_ > 8 && number(54, 4) != 0)
      masks_ = {number(54, 4), number(58, 4), number(62, 4), header >= 56 ? number(66, 4) : 0};
  }

  Raster decode() const {
    const size_t row_bytes = (width_ * bits_ + 31) / 32 * 4;
    const size_t least = has_runs() ? width_ / 255 + 1 : row_bytes;  // that a row can take
    if (height_ > 0 && least > file_.size() / height_) throw cut_short();
    Raster raster(height_, width_);
    const std::vector<uint8_t> runs = has_runs() ? expand_runs() : std::vector<uint8_t>();
    bool is_seen = false;
    for (size_t y = 0; y < height_; ++y) {
      uint8_t* next = &raster.rgba[4 * width_ * (is_top_down_ ? y : height_ - 1 - y)];
      for (size_t x = 0; x < width_; ++x, next += 4) {
        uint32_t value =
            has_runs() ? runs[y * width_ + x] : pixel(start_ + y * row_bytes, x, bits_);
        if (bits_ <= 8) value = value < colours_ ? number(palette_ + value * colour_bytes_, 3) : 0;
        for (int k = 0; k < 4; ++k)
          next[k] = uint64_t{value & masks_[k]} * 255 / std::max(masks_[k], 1U);
        is_seen |= next[3] != 0;
      }
    }
    // Many files have no opacity, or leave it at zero.
    for (size_t i = 0; !is_seen && i < raster.area(); ++i) raster.rgba[4 * i + 3] = 255;
    return raster;
  }

 private:
  static constexpr uint32_t kPlain = 0, kRuns8 = 1, kRuns4 = 2, kMasks = 3;
  using Masks = std::array<uint32_t, 4>;  // of red, green, blue and opacity

  static Error cut_short() { return bad_input("it is cut short"); }
  bool has_runs() const { return compression_ == kRuns8 || compression_ == kRuns4; }

  uint32_t number(size_t at, size_t bytes) const {
    if (at + bytes > file_.size()) throw cut_short();
    uint32_t value = 0;
    while (bytes > 0) value = value << 8 | static_cast<uint8_t>(file_[at + --bytes]);
    return value;
  }

  uint32_t pixel(size_t row, size_t x, size_t bits) const {
    if (bits >= 8) return number(row + x * bits / 8, bits / 8);
    return number(row + x * bits / 8, 1) >> (8 - bits - x * bits % 8) & ((1U << bits) - 1);
  }

  // Pairs of a count and a value. After a count of 0, the value 0 ends the row, 1 ends the image, 2
  // moves on by the next two bytes, and any other counts the plain pixels that follow.
  std::vector<uint8_t> expand_runs() const {
    const size_t bits = compression_ == kRuns8 ? 8 : 4;
    std::vector<uint8_t> indices(height_ * width_);
    for (size_t at = start_, x = 0, y = 0; y < height_ && y * width_ + x < indices.size();) {
      const auto put = [&](uint32_t index) {
        if (x < width_) indices[y * width_ + x++] = index;
      };
      const size_t count = number(at++, 1);
      const size_t value = number(at++, 1);
      if (count > 0) {
        for (size_t i = 0; i < count; ++i) put(pixel(at - 1, i % (8 / bits), bits));
      } else if (value == 0) {
        x = 0;
        ++y;
      } else if (value == 1) {
        break;
      } else if (value == 2) {
        x += number(at++, 1);
        y += number(at++, 1);
      } else {
        for (size_t i = 0; i < value; ++i) put(pixel(at, i, bits));
        at += (value * bits + 15) / 16 * 2;
      }
    }
    return indices;
  }

  std::string_view file_;
  size_t height_ = 0;
  size_t width_ = 0;
  bool is_top_down_ = false;
  uint32_t bits_ = 0;
  uint32_t compression_ = kPlain;
  size_t start_ = 0;  // of the pixels
  size_t palette_ = 0;
  size_t colours_ = 0;
  size_t colour_bytes_ = 0;
  Masks masks_{};
};

}  // namespace

Raster decode_bmp(std::string_view file) { return Bmp(file).decode(); }

}  // namespace ddp
