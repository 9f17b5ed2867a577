#include "data/unpack.h"

#include <libdeflate.h>

#include <charconv>

#include "util/memory.h"

namespace ddp {
namespace {

bool is_gzip(std::string_view bytes) { return bytes.starts_with("\x1f\x8b"); }

// Unpacks every member of a gzip file; what follows them is ignored, as gzip itself does. Returns
// whether all fit. If not, `content` is the start.
bool gunzip(std::string_view packed, double capacity, const fs::path& path, Bytes& content) {
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  const auto room = static_cast<size_t>(capacity);
  content = {};
  const std::shared_ptr<char> buffer = allocate_pages(room);
  size_t size = 0;
  libdeflate_result result = LIBDEFLATE_SUCCESS;
  while (is_gzip(packed) && result == LIBDEFLATE_SUCCESS) {
    size_t consumed = 0;
    size_t produced = 0;
    result = libdeflate_gzip_decompress_ex(inflater.get(), packed.data(), packed.size(),
                                           buffer.get() + size, room - size, &consumed, &produced);
    packed.remove_prefix(consumed);
    size += produced;
  }
  const bool fits = result == LIBDEFLATE_SUCCESS;
  if (!fits && result != LIBDEFLATE_INSUFFICIENT_SPACE) {
    throw bad_file(path, "is a gzip file that is cut short or damaged");
  }
  content = {buffer, {buffer.get(), fits ? size : room}};
  return fits;
}

}  // namespace

Error bad_file(const fs::path& path, const std::string& cause) {
  return bad_input(
      "{} {}. Put a sound copy in its place; or, if it was downloaded, delete it and run "
      "`ddp_mnist download` with the same flags.",
      path.string(), cause);
}

Bytes read_unpacked(const fs::path& path, const ExpectedSize& expected) {
  std::error_code unreadable;  // read_file() will say why
  const uintmax_t file_size = fs::file_size(path, unreadable);
  if (!unreadable) require_memory(static_cast<double>(file_size), path);
  const auto file = std::make_shared<const std::string>(read_file(path));
  if (file->starts_with("PK\3\4"))
    throw bad_input("{} is a zip archive. Unpack it first.", path.string());
  if (!is_gzip(*file)) return {file, *file};

  // No size in a gzip file can be trusted. Guessing high is free: untouched pages take no memory.
  const auto packed = static_cast<double>(file->size());
  const double allowed = memory_limit() / 2;
  Bytes content;
  if (gunzip(*file, std::min(8 * packed + 0x1p17, allowed), path, content)) return content;
  constexpr double kBestRatio = 1032;  // of deflate
  const double most =
      expected ? expected(content.view, kBestRatio * packed) : 200 * packed + 0x1p26;
  if (gunzip(*file, std::min(most, allowed), path, content)) return content;
  if (expected) throw bad_file(path, "is too long: it unpacks to more than its header promises");
  require_memory(std::min(most, allowed + 1), path);
  throw bad_input("{} unpacks to over 200 times its size. If it is sound, unpack it yourself.",
                  path.string());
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

bool is_web_page(std::string_view bytes) {
  const size_t first = bytes.find_first_not_of(" \t\r\n\xef\xbb\xbf");  // blanks and a BOM
  return first != std::string_view::npos && bytes[first] == '<';
}

}  // namespace ddp
