// Files and folders, alike whether they lie on the disk or in an archive.
#pragma once

#include <optional>
#include <vector>

#include "data/archive.h"

namespace ddp {

// Refuses a file that would not fit in memory.
std::string read_whole(const std::string& path);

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

  // By its suffix. The stem is the name without that suffix.
  bool is_archive() const { return is_file() && stem() != name(); }
  std::string stem() const;

  // A file as a folder of its members, and a folder as it is.
  File opened() const;

  // In natural order, without what macOS adds. Empty for a file.
  std::vector<File> entries_with_hidden() const;
  std::vector<File> entries() const;

  // Of an opened archive, which then seems empty. The members that were taken can still be read.
  void free_index() const;

  // What lies in the same folder of the disk.
  std::vector<File> siblings() const;

  // The content, out of its gzip, or out of a zip that holds nothing else.
  Bytes unpacked(const ExpectedSize& expected = {}) const;

  // Members that are read in this order take one pass through each archive.
  std::vector<int64_t> reading_order() const;

  // The file of the disk that holds a member, and where; unless it cannot be read by itself.
  std::optional<std::pair<std::string, Extent>> on_disk() const;

 private:
  friend class FileReader;
  struct Archive;

  File(std::string path, fs::file_type type, std::shared_ptr<const Archive> archive = {},
       int64_t position = 0);
  File as_archive(Bytes content, bool is_unpacked = false) const;
  std::vector<File> members() const;

  std::string path_;
  fs::file_type type_;
  std::shared_ptr<const Archive> archive_;
  int64_t position_ = 0;
};

// Keeps its place in the archive that it read last. Only for members is it not thread-safe.
class FileReader {
 public:
  Bytes read(const File& file);

 private:
  std::shared_ptr<const File::Archive> archive_;
  std::optional<ArchiveCursor> cursor_;
  std::unique_ptr<FileReader> outer_;  // for an archive within another
};

}  // namespace ddp
