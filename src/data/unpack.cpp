#include "data/unpack.h"

#include <libdeflate.h>
#include <sys/mman.h>

#include <charconv>

namespace ddp {
namespace {

bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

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

}  // namespace

Error bad_file(const fs::path& path, const std::string& cause) {
  return bad_input(
      "{} {}. Put a sound copy in its place; or, if it was downloaded, delete it and run "
      "`ddp_mnist download` with the same flags.",
      path.string(), cause);
}

Bytes read_unpacked(const fs::path& path) {
  const auto file = std::make_shared<const std::string>(read_file(path));
  return is_gzip(*file) ? gunzip(*file, path) : Bytes{file, *file};
}

// Each member is a header of 512 bytes, and then its content, padded to a multiple of that.
std::map<std::string, Bytes> tar_members(const Bytes& archive, const fs::path& path) {
  constexpr size_t kTarBlock = 512;
  if (is_web_page(archive.view)) throw bad_file(path, "is a web page, not an archive");
  if (archive.view.size() < kTarBlock || archive.view.substr(257, 5) != "ustar") {
    throw bad_file(path, "is not a tar archive");
  }
  std::map<std::string, Bytes> members;
  for (std::string_view rest = archive.view; !rest.empty() && rest[0] != '\0';) {
    size_t size = 0;
    if (rest.size() < kTarBlock ||
        std::from_chars(&rest[124], &rest[136], size, /*base=*/8).ec != std::errc() ||
        size > rest.size() - kTarBlock) {
      throw bad_file(path, "is a tar archive that is cut short or damaged");
    }
    const fs::path name = rest.substr(0, std::min<size_t>(rest.find('\0'), 100));
    const bool is_file = rest[156] == '0' || rest[156] == '\0';
    if (is_file) members[name.filename()] = {archive.owner, rest.substr(kTarBlock, size)};
    rest.remove_prefix(std::min(rest.size(), (size + 2 * kTarBlock - 1) / kTarBlock * kTarBlock));
  }
  return members;
}

// Shuffled batches read all over the data set, and huge pages spare them most TLB misses.
std::shared_ptr<char> allocate_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  madvise(pages, size, MADV_HUGEPAGE);
  return {static_cast<char*>(pages), [size](char* first) { munmap(first, size); }};
}

bool is_web_page(std::string_view bytes) {
  const size_t first = bytes.find_first_not_of(" \t\r\n\xef\xbb\xbf");  // blanks and a BOM
  return first != std::string_view::npos && bytes[first] == '<';
}

}  // namespace ddp
