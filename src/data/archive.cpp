#include "data/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>

#include <algorithm>
#include <clocale>

#include "util/memory.h"
#include "util/text.h"

namespace ddp {
namespace {

constexpr int64_t kMostMembers = 1 << 25;

// libarchive gives names in the thread's encoding, which is otherwise ASCII.
class Utf8Locale {
 public:
  Utf8Locale() = default;
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;
  ~Utf8Locale() {
    uselocale(before_);
    if (own_ != nullptr) freelocale(own_);
  }

 private:
  locale_t own_ = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  locale_t before_ = uselocale(own_);
};

// From the archive's top, as tar takes it, and with no slash at its end.
std::string plain_name(const fs::path& name) {
  std::string plain = name.relative_path().lexically_normal();
  if (plain.ends_with('/')) plain.pop_back();
  return plain == "." ? "" : plain;
}

}  // namespace

ArchiveCursor::ArchiveCursor(std::string path, Bytes content)
    : path_(std::move(path)),
      content_(std::move(content)),
      archive_(archive_read_new(), archive_read_free) {
  if (!archive_) throw std::bad_alloc();
  if (is_web_page(content_.view)) throw bad_file(path_, "is a web page, not an archive");
  for (const auto support :
       {archive_read_support_format_tar, archive_read_support_format_zip_seekable,
        archive_read_support_filter_gzip, archive_read_support_filter_bzip2,
        archive_read_support_filter_xz, archive_read_support_filter_zstd}) {
    support(archive_.get());
  }
  const std::string_view bytes = content_.view;
  if (!content_.owner) file_ = Descriptor(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
  if (!content_.owner && !file_)
    throw bad_input("cannot read {}: {}. Check the path and its permissions.", printable(path_),
                    errno_text());
  // With small blocks, listing a tar reads little more than its headers.
  const int status = content_.owner
                         ? archive_read_open_memory(archive_.get(), bytes.data(), bytes.size())
                         : archive_read_open_fd(archive_.get(), file_.get(), 1 << 12);
  if (status < ARCHIVE_WARN) throw damaged();
}

ArchiveCursor::Index ArchiveCursor::list(std::vector<Extent>* extents) && {
  const Utf8Locale locale;
  const auto packed =
      static_cast<double>(content_.owner ? content_.view.size() : fs::file_size(path_));
  const double memory = memory_limit();
  double unpacked = 0;
  double listed = 0;
  Index index;
  std::map<std::string, std::string> links;
  while (advance()) {
    if (position_ == kMostMembers) {
      throw bad_input("{} has more than {} members. Use fewer.", printable(path_), kMostMembers);
    }
    unpacked += 512 + std::max<double>(archive_entry_size(entry_), 0);
    if (unpacked > kBestDeflateRatio * packed + 0x1p26) {
      throw bad_input("{} unpacks to over {} times its size. If it is valid, unpack it yourself.",
                      printable(path_), kBestDeflateRatio);
    }
    const char* given = archive_entry_pathname(entry_);
    if (given == nullptr) throw damaged();
    const std::string name = plain_name(given);
    if (name == ".." || name.starts_with("../")) {
      throw bad_input("{} has the member {}, which lies outside it. Pack it again without '..'.",
                      printable(path_), printable(given));
    }
    if (name.size() > 4096 || std::ranges::count(name, '/') > kMostDepth) {
      throw bad_input("{} has a name of over 4096 bytes or {} folders. Shorten it.",
                      printable(path_), kMostDepth);
    }
    listed += 256 + 2 * static_cast<double>(name.size());
    if (listed > memory / 2) require_memory(listed, "the list of files in " + printable(path_));

    if (extents != nullptr) extents->push_back(extent());
    if (name.empty()) continue;
    const auto type = archive_entry_filetype(entry_);
    if (const char* target = archive_entry_hardlink(entry_)) {
      links[name] = plain_name(target);
    } else if (const char* relative = archive_entry_symlink(entry_)) {
      const bool is_absolute = *relative == '/';
      links[name] = is_absolute ? "" : plain_name(fs::path(name).parent_path() / relative);
    } else {
      index[type == AE_IFDIR ? name + '/' : name] = type == AE_IFREG ? position_ : kNowhere;
    }
  }
  for (auto [name, target] : links) {
    for (int hops = 0; hops < 8 && links.contains(target); ++hops) target = links[target];
    const auto found = index.find(target);
    index[name] = found == index.end() ? kNowhere : found->second;
  }
  return index;
}

std::vector<std::string> ArchiveCursor::first_names(size_t most) && {
  std::vector<std::string> names;
  while (names.size() < most && advance()) {
    const char* name = archive_entry_pathname(entry_);
    names.emplace_back(name != nullptr ? name : "");
  }
  return names;
}

// libarchive has just read the header, and names a zip member's method in its format.
Extent ArchiveCursor::extent() const {
  archive* own = archive_.get();
  const std::string_view format = archive_format_name(own);
  const bool is_tar = (archive_format(own) & ARCHIVE_FORMAT_BASE_MASK) == ARCHIVE_FORMAT_TAR;
  const bool is_deflated = format.ends_with("(deflation)");
  if (archive_filter_code(own, 0) != ARCHIVE_FILTER_NONE ||
      archive_entry_sparse_count(entry_) > 0 || archive_entry_is_encrypted(entry_) != 0 ||
      !(is_tar || is_deflated || format.ends_with("(uncompressed)"))) {
    return {};
  }
  return {archive_filter_bytes(own, 0), archive_entry_size(entry_), is_deflated};
}

Bytes ArchiveCursor::read(int64_t position) {
  while (position_ < position) {
    if (!advance()) throw damaged();
  }
  if (member_.owner) return member_;
  const auto size = static_cast<size_t>(archive_entry_size(entry_));
  require_memory(static_cast<double>(size), "a member of " + printable(path_));
  // Left untouched until it is filled, since the size is only a claim. Asking for a byte more makes
  // libarchive compare the checksum.
  const std::shared_ptr<char[]> bytes(new char[size + 1]);
  if (archive_read_data(archive_.get(), bytes.get(), size + 1) != static_cast<la_ssize_t>(size))
    throw damaged();
  return member_ = {bytes, {bytes.get(), size}};
}

bool ArchiveCursor::advance() {
  member_ = {};
  const int status = archive_read_next_header(archive_.get(), &entry_);
  if (status == ARCHIVE_EOF) return false;
  if (status != ARCHIVE_OK && status != ARCHIVE_WARN) throw damaged();
  ++position_;
  return true;
}

Error ArchiveCursor::damaged() const {
  const char* cause = archive_error_string(archive_.get());
  return bad_file(path_, fmt::format("is cut short, damaged, or no zip or tar archive ({})",
                                     printable(cause != nullptr ? cause : "it ends early")));
}

}  // namespace ddp
