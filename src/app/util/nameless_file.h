#pragma once

#include <vector>

#include "engine/core/files.h"

namespace ddp {

// A file that is being written. Until it is named, it vanishes however the process ends.
class NamelessFile {
 public:
  // It lies in the folder of `path`, which is to be its name.
  explicit NamelessFile(fs::path path);

  void write(uint64_t offset, std::string_view bytes) const;
  OpenFile content() const { return open_file(handle()); }

  // A path by which the processes of this host can open it.
  std::string handle() const;

  // For files of one folder that belong together. The last is missing while the others are
  // replaced, so whoever finds it has no mix of old and new.
  static void name_together(const std::vector<const NamelessFile*>& files);

 private:
  void save_as(const fs::path& name) const;

  fs::path path_;
  Descriptor file_;
};

}  // namespace ddp
