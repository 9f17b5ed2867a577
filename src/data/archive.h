// Zip and tar archives, by libarchive. Nothing is ever extracted, so no name can reach the disk.
#pragma once

#include <map>
#include <vector>

#include "data/unpack.h"
#include "util/descriptor.h"

struct archive;
struct archive_entry;

namespace ddp {

// Of folders within a class's folder, or within an archive.
constexpr int kMostDepth = 32;

// Where a member's bytes lie within its archive.
struct Extent {
  int64_t offset = -1;  // -1 if they can be reached only through all before them
  int64_t size = 0;     // unpacked
  bool is_deflated = false;
};

// Goes through an archive's members, from the first to the last.
class ArchiveCursor {
 public:
  static constexpr int64_t kNowhere = -1;
  // The position of each file's content, by its name. Folders end in a slash. They are kNowhere,
  // and so is a link that leads to no file of the archive.
  using Index = std::map<std::string, int64_t>;

  // Reads `content` if there is any, and else the file at `path`.
  ArchiveCursor(std::string path, Bytes content);

  // Gives `extents` one for each position.
  Index list(std::vector<Extent>* extents = nullptr) &&;
  std::vector<std::string> first_names(size_t most) &&;

  bool has_passed(int64_t position) const { return position < position_; }
  Bytes read(int64_t position);

 private:
  bool advance();
  Extent extent() const;
  Error damaged() const;

  std::string path_;
  Bytes content_;
  Descriptor file_;
  std::unique_ptr<archive, int (*)(archive*)> archive_;
  archive_entry* entry_ = nullptr;
  int64_t position_ = -1;
  Bytes member_;  // at that position, once it is read: several links may lead to it
};

}  // namespace ddp
