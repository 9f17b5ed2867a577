// Where each image of a streamed data set lies. An image takes 32 bytes and its own name, in two
// flat arrays that a node's ranks can share.
#pragma once

#include "app/data/file.h"

namespace ddp {

struct FileList {
  struct Entry {
    int64_t offset;  // of a member, within the archive
    uint32_t size;
    uint32_t folder;  // these three are offsets into `names`
    uint32_t name;
    uint32_t archive;  // 0 for a file that is in no archive
    uint32_t stamp;    // of the file or its archive
    bool is_zipped;
    bool is_deflated;
  };

  std::shared_ptr<const Entry> entries{};
  std::shared_ptr<const char> names{};  // each ends in a zero
  size_t names_size = 0;
  std::shared_ptr<const void> spool{};  // keeps the temporary copy open, if one was made

  std::string path(size_t i) const;
  std::string shown(size_t i) const;

  // Thread-safe. Refuses a file that has changed since it was listed.
  Bytes read(size_t i) const;
};

// The members of a compressed tar cannot be read one by one, and are copied into a temporary file.
FileList list_of_files(const std::vector<File>& files);

}  // namespace ddp
