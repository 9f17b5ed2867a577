// An IDX file is two zero bytes, the element type, the number of dimensions, each dimension as four
// big-endian bytes, and then the elements.
#include "data/idx.h"

#include <libdeflate.h>
#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <vector>

#include "util/error.h"

namespace ddp {
namespace {

constexpr uint8_t kUnsignedByte = 0x08;
constexpr int64_t kMaxFeatures = 1 << 24;

// Bytes and what keeps them alive.
struct Bytes {
  std::shared_ptr<const void> owner;
  std::string_view view;
};

struct IdxArray {
  std::shared_ptr<const uint8_t> elements;
  std::vector<int> shape;
};

Error bad_file(const fs::path& path, const std::string& cause) {
  return bad_input(
      "{} {}. Put a sound copy in its place; or, if it was downloaded, delete it and run "
      "`ddp_mnist download` with the same flags.",
      path.string(), cause);
}

bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

// Shuffled batches read all over the data set, and huge pages spare them most TLB misses.
std::shared_ptr<char> allocate_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<char*>(pages), [size](char* first) { munmap(first, size); }};
}

// Unpacks every member of a gzip file. What follows them is ignored, as gzip itself does.
Bytes gunzip(std::string_view packed, const fs::path& path) {
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  // No size in the file can be trusted. Guessing high is free: untouched pages take no memory.
  for (size_t capacity = 8 * packed.size();; capacity *= 4) {
    const std::shared_ptr<char> buffer = allocate_pages(capacity);
    size_t size = 0;
    libdeflate_result result = LIBDEFLATE_SUCCESS;
    for (std::string_view rest = packed; is_gzip(rest) && result == LIBDEFLATE_SUCCESS;) {
      size_t consumed = 0;
      size_t produced = 0;
      result =
          libdeflate_gzip_decompress_ex(inflater.get(), rest.data(), rest.size(),
                                        buffer.get() + size, capacity - size, &consumed, &produced);
      rest.remove_prefix(consumed);
      size += produced;
    }
    if (result == LIBDEFLATE_SUCCESS) return {buffer, {buffer.get(), size}};
    if (result != LIBDEFLATE_INSUFFICIENT_SPACE) {
      throw bad_file(path, "is a gzip file that is cut short or damaged");
    }
  }
}

Bytes read_unpacked(const fs::path& path) {
  const auto file = std::make_shared<const std::string>(read_file(path));
  return is_gzip(*file) ? gunzip(*file, path) : Bytes{file, *file};
}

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

bool is_web_page(std::string_view bytes) {
  const size_t first = bytes.find_first_not_of(" \t\r\n\xef\xbb\xbf");  // blanks and a BOM
  return first != std::string_view::npos && bytes[first] == '<';
}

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
