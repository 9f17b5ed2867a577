// Files and folders, alike whether they lie on the disk or in an archive.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "app/data/archive.h"

namespace ddp {

// Refuses a file that would not fit in memory.
Bytes read_whole(const std::string& path);

// A hash of the file's size and times, which changes when the file is written or replaced.
uint32_t stamp_of(const std::string& path);

// Call this after reading a file, to refuse what was read if the file has changed.
void require_unchanged(const std::string& path, uint32_t stamp);

// A member that can be read by itself, straight from an archive on the disk.
struct StoredMember {
  std::string archive;
  uint32_t stamp;  // from before the archive was listed
  Extent extent;

  Bytes read(const std::string& path) const;
};

class File {
 public:
  explicit File(const fs::path& path);

  // For a member, its archive's path and then its name in there, as in a.zip/cat/1.jpg.
  const std::string& path() const { return path_; }
  std::string name() const;
  std::string shown() const;  // the path, safe to print

  // Neither holds for what is missing, such as the target of a link.
  bool is_file() const { return type_ == fs::file_type::regular; }
  bool is_folder() const { return type_ == fs::file_type::directory; }
  bool is_member() const { return archive_ != nullptr; }

  // Its archive has an earlier member of the same name, which entries() leaves out.
  bool hides_another() const { return hides_another_; }

  // Goes by the name's suffix, such as .tar.gz. The stem is the name without that suffix.
  bool is_archive() const { return is_file() && stem() != name(); }
  std::string stem() const;

  // Lists an archive, and returns it as a folder of its members. A folder is returned as it is.
  File opened() const;

  // In natural order, without what macOS adds. Empty for a file.
  std::vector<File> entries_with_hidden() const;
  std::vector<File> entries() const;

  // What lies at that path from this folder, which may be nothing.
  File at(const fs::path& relative) const;
  File parent() const;

  // An opened archive's files at any depth, including all of those that share a name.
  std::vector<File> all_members() const;

  // Drops an opened archive's listing. It then seems empty, but its members can still be read.
  void free_memory() const;

  // The content, out of its gzip, or out of a zip that holds nothing else.
  Bytes unpacked(const ExpectedSize& expected = {}) const;

  // A sort key: members that are read in this order take one pass through each archive.
  std::vector<int64_t> reading_order() const;

  // Nothing for a member that cannot be read by itself.
  std::optional<StoredMember> on_disk() const;

 private:
  friend class FileReader;
  struct Listing;
  struct Archive;

  File(std::string path, fs::file_type type, std::shared_ptr<Archive> archive = {},
       int64_t position = 0);
  File member(const std::string& name, int64_t position) const;
  std::vector<File> members() const;
  const std::map<int64_t, Listing>& list_inner_archives() const;
  std::optional<Bytes> read_by_itself() const;

  std::string path_;
  fs::file_type type_;
  bool hides_another_ = false;
  std::shared_ptr<Archive> archive_;
  int64_t position_ = 0;
};

// Sorts indices so that their files take one pass through each archive. `file_at` gives the file.
template <class FileAt>
std::vector<int32_t> in_reading_order(std::vector<int32_t> indices, const FileAt& file_at) {
  std::vector<std::pair<std::vector<int64_t>, int32_t>> keyed;
  keyed.reserve(indices.size());
  for (const int32_t i : indices) keyed.emplace_back(file_at(i).reading_order(), i);
  std::ranges::sort(keyed);
  std::ranges::transform(keyed, indices.begin(), [](const auto& entry) { return entry.second; });
  return indices;
}

// Keeps its position in the archive that it read last, so it is thread-safe only for plain files.
class FileReader {
 public:
  Bytes read(const File& file);

 private:
  std::shared_ptr<File::Archive> archive_;
  std::optional<ArchiveCursor> cursor_;
  std::unique_ptr<FileReader> outer_;  // for an archive within another
};

}  // namespace ddp
