// A BMP file is 14 bytes, a header that starts with its own size, perhaps masks or a palette, and
// rows that are padded to four bytes, the lowest first. Its numbers are little-endian.
#include <algorithm>
#include <array>

#include "app/data/codecs/raster.h"
#include "app/data/unpack.h"

namespace ddp {
namespace {

struct BmpReader {
  std::string_view file;

  uint32_t number(size_t at, size_t bytes) const {
    if (at + bytes > file.size()) throw bad_input("it is cut short");
    return unsigned_in(file.substr(at, bytes));
  }

  uint32_t pixel(size_t row, size_t x, size_t bits) const {
    if (bits >= 8) return number(row + x * bits / 8, bits / 8);
    return number(row + x * bits / 8, 1) >> (8 - bits - x * bits % 8) & ((1U << bits) - 1);
  }

  // Pairs of a count and a value. After a count of 0, the value 0 ends the row, 1 ends the image, 2
  // moves on by the next two bytes, and any other counts the plain pixels that follow.
  std::vector<uint8_t> expand_runs(size_t start, size_t height, size_t width, size_t bits) const {
    std::vector<uint8_t> indices(height * width);
    for (size_t at = start, x = 0, y = 0; y < height && y * width + x < indices.size();) {
      const auto put = [&](uint32_t index) {
        if (x < width) indices[y * width + x++] = index;
      };
      const size_t count = number(at, 1);
      const size_t value = number(at + 1, 1);
      at += 2;
      if (count > 0) {
        for (size_t i = 0; i < count; ++i) put(pixel(at - 1, i % (8 / bits), bits));
      } else if (value == 0) {
        x = 0;
        ++y;
      } else if (value == 1) {
        break;
      } else if (value == 2) {
        x += number(at, 1);
        y += number(at + 1, 1);
        at += 2;
      } else {
        for (size_t i = 0; i < value; ++i) put(pixel(at, i, bits));
        at += (value * bits + 15) / 16 * 2;
      }
    }
    return indices;
  }
};

}  // namespace

Raster decode_bmp(std::string_view file) {
  constexpr uint32_t kPlain = 0, kRuns8 = 1, kRuns4 = 2, kMasks = 3;
  using Masks = std::array<uint32_t, 4>;  // of red, green, blue and opacity
  const BmpReader bmp{file};
  const size_t header = bmp.number(14, 4);
  const bool is_os2 = header == 12;
  if (!is_os2 && (header < 40 || header > 124)) throw bad_input("its BMP header is unknown");
  const int64_t rows =
      is_os2 ? int64_t{bmp.number(20, 2)} : static_cast<int32_t>(bmp.number(22, 4));
  const size_t height = std::abs(rows);
  const size_t width = bmp.number(18, is_os2 ? 2 : 4);
  const uint32_t bits = bmp.number(is_os2 ? 24 : 28, 2);
  const uint32_t compression = is_os2 ? kPlain : bmp.number(30, 4);
  const bool has_runs = compression == kRuns8 || compression == kRuns4;
  if (std::ranges::count(std::array{1U, 4U, 8U, 16U, 24U, 32U}, bits) == 0 ||
      compression > kMasks || (has_runs && bits > 8)) {
    throw bad_input("it has {} bits a pixel and the compression {}", bits, compression);
  }
  size_t start = bmp.number(10, 4);
  const size_t palette = 14 + header;
  const size_t colour_bytes = is_os2 ? 3 : 4;
  size_t colours = bits > 8 || is_os2 ? 0 : bmp.number(46, 4);
  if (bits <= 8 && colours == 0) colours = 1U << bits;
  // Some writers leave the palette out of the count.
  if (start == 0 || start == palette) start = palette + colour_bytes * colours;

  Masks masks = bits == 16 ? Masks{0x7c00, 0x3e0, 0x1f, 0} : Masks{0xff0000, 0xff00, 0xff, 0};
  if (compression == kMasks && bits > 8 && bmp.number(54, 4) != 0)
    masks = {bmp.number(54, 4), bmp.number(58, 4), bmp.number(62, 4),
             header >= 56 ? bmp.number(66, 4) : 0};

  const size_t row_bytes = (width * bits + 31) / 32 * 4;
  const size_t least = has_runs ? width / 255 + 1 : row_bytes;  // bytes that a row can take
  if (height > 0 && least > file.size() / height) throw bad_input("it is cut short");
  Raster raster(height, width);
  const std::vector<uint8_t> runs =
      has_runs ? bmp.expand_runs(start, height, width, compression == kRuns8 ? 8 : 4)
               : std::vector<uint8_t>();
  bool has_opacity = false;
  for (size_t y = 0; y < height; ++y) {
    uint8_t* next = &raster.rgba[4 * width * (rows < 0 ? y : height - 1 - y)];
    for (size_t x = 0; x < width; ++x, next += 4) {
      uint32_t value = has_runs ? runs[y * width + x] : bmp.pixel(start + y * row_bytes, x, bits);
      if (bits <= 8) value = value < colours ? bmp.number(palette + value * colour_bytes, 3) : 0;
      for (int k = 0; k < 4; ++k)
        next[k] = uint64_t{value & masks[k]} * 255 / std::max(masks[k], 1U);
      has_opacity |= next[3] != 0;
    }
  }
  // Many files have no opacity, or leave it at zero.
  for (size_t i = 0; !has_opacity && i < raster.area(); ++i) raster.rgba[4 * i + 3] = 255;
  return raster;
}

}  // namespace ddp
