// Zip and tar archives, by libarchive. Nothing is ever extracted, so no name can reach the disk.
#pragma once

#include <map>
#include <vector>

#include "app/data/unpack.h"
#include "engine/core/descriptor.h"

struct archive;
struct archive_entry;
struct gzFile_s;

namespace ddp {

// Of folders within a class's folder, or within an archive.
constexpr int kMostDepth = 32;

// Of an archive or a data set.
constexpr int kMostFiles = 1 << 25;

// Where a member's bytes lie within its archive.
struct Extent {
  int64_t offset = -1;     // -1 if they can be reached only through all before them
  int64_t size = 0;        // unpacked
  bool is_zipped = false;  // then it has a checksum
  bool is_deflated = false;
};

// Reads one member by itself. `path` is the member's.
Bytes read_member(const OpenFile& archive, const Extent& extent, const std::string& path);

// Goes through an archive's members, from the first to the last.
class ArchiveCursor {
 public:
  static constexpr int64_t kNowhere = -1;
  // The position of each file's content, by its name. Folders end in a slash. They are kNowhere,
  // and so is a link that leads to no file of the archive. A name may be there more than once.
  using Index = std::multimap<std::string, int64_t>;

  // Of members with one name, unpacking leaves the last.
  static int64_t last_position(const Index& index, const std::string& name);

  // Reads `content` if there is any, which must not be gzipped, and else the file at `path`.
  ArchiveCursor(std::string path, Bytes content);
  ArchiveCursor(const ArchiveCursor&) = delete;
  ArchiveCursor& operator=(const ArchiveCursor&) = delete;

  // Gives `extents` one for each position.
  Index list(std::vector<Extent>* extents = nullptr) &&;

  // Whether one of the first members has such a name.
  bool finds_early(const std::function<bool(const std::string&)>& is_wanted) &&;

  bool has_passed(int64_t position) const { return position < position_; }
  Bytes read(int64_t position);

 private:
  int open_on_disk();
  bool advance();
  bool is_tar() const;
  Extent extent() const;
  Error damaged() const;

  std::string path_;
  Bytes content_;
  Descriptor file_;
  std::shared_ptr<gzFile_s> gzip_;
  std::string block_;  // the last that came out of it
  std::unique_ptr<archive, int (*)(archive*)> archive_;
  archive_entry* entry_ = nullptr;
  int64_t position_ = -1;
  Bytes member_;  // at that position, once it is read: several links may lead to it
};

}  // namespace ddp
