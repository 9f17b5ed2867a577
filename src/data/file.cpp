#include "data/file.h"

#include <algorithm>

#include "util/memory.h"
#include "util/text.h"

namespace ddp {

struct File::Archive {
  File file;
  Bytes content;  // if it is kept in memory
  mutable ArchiveCursor::Index index;
  int nesting;
  std::vector<Extent> extents;  // by position; none if `content` is not as the file has it
};

namespace {

// As in a zip that holds ImageNet's tar, which holds a tar for each class.
constexpr int kMostNesting = 3;

fs::file_type type_of(const fs::directory_entry& entry) {
  std::error_code missing;
  if (entry.is_regular_file(missing)) return fs::file_type::regular;
  return entry.is_directory(missing) ? fs::file_type::directory : fs::file_type::not_found;
}

Bytes read_from_disk(const File& file) {
  const auto bytes = std::make_shared<const std::string>(read_whole(file.path()));
  return {bytes, *bytes};
}

}  // namespace

std::string read_whole(const std::string& path) try {
  const OpenFile file = open_file(path);
  require_memory(static_cast<double>(file.size), path);
  return file.text(0, file.size);
} catch (const Error& error) {
  throw Error(error.status, printable(error.what()));
}

File::File(const fs::path& path) : path_(path) {
  std::error_code missing;
  type_ = fs::status(path, missing).type();
}

File::File(std::string path, fs::file_type type, std::shared_ptr<const Archive> archive,
           int64_t position)
    : path_(std::move(path)), type_(type), archive_(std::move(archive)), position_(position) {}

std::string File::name() const {
  const std::string_view path(path_.data(), path_.find_last_not_of('/') + 1);
  return std::string(path.substr(path.rfind('/') + 1));
}

std::string File::shown() const { return printable(path_); }

std::string File::stem() const {
  std::string own = name();
  if (!is_file()) return own;
  const std::string lower = lower_case(own);
  for (const std::string_view suffix : {".zip", ".npz", ".tar", ".tgz", ".tbz2", ".txz", ".tar.gz",
                                        ".tar.bz2", ".tar.xz", ".tar.zst"}) {
    if (lower.ends_with(suffix)) return own.substr(0, own.size() - suffix.size());
  }
  return own;
}

File File::opened() const {
  if (!is_file()) return *this;
  if (is_member()) return as_archive(FileReader().read(*this));
  // libdeflate unpacks a small one several times faster than libarchive, and only once.
  const double small = path_.ends_with("gz") ? std::min(0x1p28, memory_limit() / 64) : 0x1p16;
  const bool is_small = static_cast<double>(fs::file_size(path_)) < small;
  const Bytes packed = is_small ? read_from_disk(*this) : Bytes();
  const Bytes content = gunzipped(packed, path_);
  return as_archive(content, /*is_unpacked=*/content.owner != packed.owner);
}

File File::as_archive(Bytes content, bool is_unpacked) const {
  const int nesting = is_member() ? archive_->nesting + 1 : 1;
  if (nesting > kMostNesting) {
    throw bad_input("{} lies within {} other archives. Unpack the outer one.", shown(),
                    nesting - 1);
  }
  std::vector<Extent> extents;
  ArchiveCursor::Index index = ArchiveCursor(path_, content).list(is_unpacked ? nullptr : &extents);
  if (is_member()) content = {};  // there may be a thousand such
  return {path_, fs::file_type::directory,
          std::make_shared<const Archive>(
              Archive{*this, content, std::move(index), nesting, std::move(extents)})};
}

std::vector<File> File::members() const {
  const std::string top = archive_->file.path_ + '/';
  const std::string folder = (path_ + '/').substr(top.size());
  const ArchiveCursor::Index& index = archive_->index;
  std::vector<File> found;
  for (auto next = index.upper_bound(folder);
       next != index.end() && next->first.starts_with(folder);) {
    const auto& [name, position] = *next++;
    const std::string own = name.substr(0, name.find('/', folder.size()));
    const fs::file_type type = own != name                           ? fs::file_type::directory
                               : position == ArchiveCursor::kNowhere ? fs::file_type::not_found
                                                                     : fs::file_type::regular;
    found.push_back({top + own, type, archive_, position});
    if (own != name) next = index.lower_bound(own + char{'/' + 1});  // past all that it holds
  }
  return found;
}

std::vector<File> File::entries_with_hidden() const {
  if (!is_folder()) return {};
  std::vector<File> found;
  if (is_member()) {
    found = members();
  } else {
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(path_, error))
      found.push_back({entry.path(), type_of(entry)});
    if (error) {
      throw bad_input("cannot look into {}: {}. Check its permissions.", shown(), error.message());
    }
  }
  std::erase_if(found, [](const File& entry) {
    const std::string name = entry.name();
    return name.starts_with("._") || name == "__MACOSX" || name == "lost+found";
  });
  std::ranges::sort(found, in_natural_order, &File::path_);
  return found;
}

std::vector<File> File::entries() const {
  std::vector<File> found = entries_with_hidden();
  std::erase_if(found, [](const File& entry) { return entry.name().starts_with('.'); });
  return found;
}

void File::free_index() const { archive_->index.clear(); }

std::vector<File> File::siblings() const {
  const fs::path folder = fs::path(path_).parent_path();
  return is_member() ? std::vector<File>() : File(folder.empty() ? "." : folder).entries();
}

Bytes File::unpacked(const ExpectedSize& expected) const {
  Bytes bytes = FileReader().read(*this);
  if (bytes.view.starts_with("PK\3\4")) {
    ArchiveCursor::Index index = ArchiveCursor(path_, bytes).list();
    std::erase_if(index, [](const auto& member) {
      return member.second == ArchiveCursor::kNowhere || member.first.starts_with("__MACOSX/");
    });
    if (index.size() != 1) {
      throw bad_input(
          "{} is a zip archive of {} files, where one was expected. Unpack it; or if it is a "
          "spreadsheet, save it as CSV.",
          shown(), index.size());
    }
    bytes = ArchiveCursor(path_, bytes).read(index.begin()->second);
  }
  return gunzipped(bytes, path_, expected);
}

// NOLINTBEGIN(misc-no-recursion): as deep as archives are nested
std::vector<int64_t> File::reading_order() const {
  if (!is_member()) return {};
  std::vector<int64_t> order = archive_->file.reading_order();
  order.push_back(static_cast<int64_t>(std::hash<std::string>()(archive_->file.path_)));
  order.push_back(position_);
  return order;
}

std::optional<std::pair<std::string, Extent>> File::on_disk() const {
  if (!is_file() || archive_->extents.empty()) return std::nullopt;
  Extent extent = archive_->extents[position_];
  if (extent.offset < 0) return std::nullopt;
  if (!archive_->file.is_member()) return {{archive_->file.path_, extent}};
  const auto outer = archive_->file.on_disk();
  if (!outer || outer->second.is_deflated) return std::nullopt;
  extent.offset += outer->second.offset;
  return {{outer->first, extent}};
}

Bytes FileReader::read(const File& file) {
  if (!file.is_member()) return read_from_disk(file);
  if (!file.is_file()) {
    throw bad_input("{} is a link to no file within its archive. Pack the file itself.",
                    file.shown());
  }
  if (!cursor_ || archive_ != file.archive_ || cursor_->has_passed(file.position_)) {
    cursor_.reset();
    archive_ = file.archive_;
    const File& whole = archive_->file;
    if (!outer_) outer_ = std::make_unique<FileReader>();
    cursor_.emplace(whole.path_, whole.is_member() ? outer_->read(whole) : archive_->content);
  }
  return cursor_->read(file.position_);
}
// NOLINTEND(misc-no-recursion)

}  // namespace ddp
