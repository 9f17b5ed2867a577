// Files and folders, alike whether they lie on the disk or in an archive.
#pragma once

#include <optional>
#include <vector>

#include "app/data/archive.h"

namespace ddp {

// Refuses a file that would not fit in memory.
std::string read_whole(const std::string& path);

// Changes when the file at that path is written or replaced.
uint32_t stamp_of(const std::string& path);

// What was read from a file counts only if this passes afterwards.
void require_unchanged(const std::string& path, uint32_t stamp);

// A member as it lies in a file of the disk.
struct StoredMember {
  std::string archive;
  uint32_t stamp;  // from before the archive was listed
  Extent extent;

  Bytes read(const std::string& path) const;
};

class File {
 public:
  explicit File(const fs::path& path);

  // A member's path goes on from its archive's.
  const std::string& path() const { return path_; }
  std::string name() const;
  std::string shown() const;  // the path, safe to print

  // Neither holds for what is missing, such as the target of a link.
  bool is_file() const { return type_ == fs::file_type::regular; }
  bool is_folder() const { return type_ == fs::file_type::directory; }
  bool is_member() const { return archive_ != nullptr; }

  // Its archive has an earlier member of the same name, which entries() leaves out.
  bool hides_another() const { return hides_another_; }

  // By its suffix. The stem is the name without that suffix.
  bool is_archive() const { return is_file() && stem() != name(); }
  std::string stem() const;

  // A file as a folder of its members, and a folder as it is.
  File opened() const;

  // In natural order, without what macOS adds. Empty for a file.
  std::vector<File> entries_with_hidden() const;
  std::vector<File> entries() const;

  // What lies at that path from this folder, which may be nothing.
  File at(const fs::path& relative) const;
  File parent() const;

  // Of an opened archive: all but its folders, at any depth, and each of those that share a name.
  std::vector<File> all_members() const;

  // Of an opened archive, which then seems empty. The members that were taken can still be read.
  void free_memory() const;

  // The content, out of its gzip, or out of a zip that holds nothing else.
  Bytes unpacked(const ExpectedSize& expected = {}) const;

  // Members that are read in this order take one pass through each archive.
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

// Keeps its place in the archive that it read last. Only for members is it not thread-safe.
class FileReader {
 public:
  Bytes read(const File& file);

 private:
  std::shared_ptr<File::Archive> archive_;
  std::optional<ArchiveCursor> cursor_;
  std::unique_ptr<FileReader> outer_;  // for an archive within another
};

}  // namespace ddp
