#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/core/descriptor.h"

namespace ddp {

namespace fs = std::filesystem;

// The content of an open file, whatever becomes of its name.
struct OpenFile {
  uint64_t size = 0;
  std::function<void(uint64_t offset, std::span<char> into)> read;

  std::string text(uint64_t offset, size_t count) const {
    std::string part(count, '\0');
    read(offset, part);
    return part;
  }
};

// With `must_not_change`, a read fails once the file has been written to.
OpenFile open_file(const fs::path& path, bool must_not_change = false);
std::string read_file(const fs::path& path);

// Continues the checksum `crc` over the bytes from `offset` on.
uint32_t crc32_of(const OpenFile& file, uint64_t offset = 0, uint32_t crc = 0);

// For the files of /proc, which tell no size. Empty if it cannot be read.
std::string read_proc(const fs::path& name);

// Unless `done`, fails with errno as the cause.
void require_written(bool done, const fs::path& path);

// Writes a temporary file, syncs it and renames it: `path` is always whole, old or new.
void write_file(const fs::path& path, std::string_view bytes);

// The same, with the content that `fill` writes.
using WriteAt = std::function<void(uint64_t offset, std::string_view bytes)>;
void write_file_in_pieces(const fs::path& path, const std::function<void(const WriteAt&)>& fill);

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

// Creates the folder if need be, and proves that it takes files. `flag` is what chose the folder.
void prepare_folder(const fs::path& folder, std::string_view flag);

// The path itself, or the nearest above it that exists.
fs::path nearest_existing(const fs::path& path);

// A path as one word of a shell command, for the commands that messages suggest.
std::string shell_word(const fs::path& path);

}  // namespace ddp
