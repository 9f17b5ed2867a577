// An IDX file is two zero bytes, the element type, the number of dimensions, each dimension as four
// big-endian bytes, and then the elements.
#include "data/idx.h"

#include <algorithm>
#include <climits>
#include <vector>

#include "data/unpack.h"

namespace ddp {
namespace {

constexpr uint8_t kUnsignedByte = 0x08;
constexpr int64_t kMaxFeatures = 1 << 24;

struct IdxArray {
  std::shared_ptr<const uint8_t> elements;
  std::vector<int> shape;
};

IdxArray read_array(const fs::path& path, int dimensions, std::string_view role) {
  const Bytes bytes = read_unpacked(path);
  const auto* data = reinterpret_cast<const uint8_t*>(bytes.view.data());
  const size_t size = bytes.view.size();
  if (size == 0) throw bad_file(path, "is empty");
  if (is_web_page(bytes.view)) throw bad_file(path, "is a web page, not an IDX file");
  if (size < 4 || data[0] != 0 || data[1] != 0) throw bad_file(path, "is not an IDX file");
  if (data[2] != kUnsignedByte) {
    throw bad_file(path, fmt::format("has IDX type {:#04x}, not unsigned bytes (0x08)", data[2]));
  }
  if (data[3] != dimensions) {
    throw bad_file(path, fmt::format("does not hold {}: its number of dimensions is {}, not {}",
                                     role, data[3], dimensions));
  }
  const size_t header = 4 + 4 * static_cast<size_t>(dimensions);
  if (size < header) throw bad_file(path, "is cut short within its header");

  std::vector<int> shape;
  double promised = 1;  // a double cannot overflow
  for (const uint8_t* p = data + 4; p < data + header; p += 4) {
    const uint32_t extent = uint32_t{p[0]} << 24 | p[1] << 16 | p[2] << 8 | p[3];
    if (extent == 0) throw bad_file(path, fmt::format("holds no {}", role));
    if (extent > INT_MAX) throw bad_file(path, fmt::format("has a dimension of {}", extent));
    shape.push_back(static_cast<int>(extent));
    promised *= extent;
  }
  const auto held = static_cast<double>(size - header);
  if (held != promised) {
    throw bad_file(path,
                   fmt::format("is {}: its header promises {:.0f} bytes of {}, and {:.0f} follow",
                               held < promised ? "cut short" : "too long", promised, role, held));
  }
  return {{bytes.owner, data + header}, shape};
}

}  // namespace

Dataset read_idx(const fs::path& images, const fs::path& labels) {
  const IdxArray pixels = read_array(images, 3, "images");
  const IdxArray classes = read_array(labels, 1, "labels");
  const int count = pixels.shape[0];
  if (classes.shape[0] != count) {
    throw bad_file(labels, fmt::format("has {} labels for the {} images of {}", classes.shape[0],
                                       count, images.filename().string()));
  }
  if (int64_t{pixels.shape[1]} * pixels.shape[2] > kMaxFeatures) {
    throw bad_input("{} has images of more than {} pixels. Scale them down.", images.string(),
                    kMaxFeatures);
  }
  const uint8_t* first = classes.elements.get();
  const auto widened = std::make_shared<const std::vector<int32_t>>(first, first + count);
  return {.pixels = pixels.elements,
          .labels = {widened, widened->data()},
          .count = count,
          .height = pixels.shape[1],
          .width = pixels.shape[2],
          .classes = std::ranges::max(*widened) + 1};
}

}  // namespace ddp
