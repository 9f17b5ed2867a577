#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "engine/core/descriptor.h"

namespace ddp {

namespace fs = std::filesystem;

// The content of an open file, whatever becomes of its name.
struct OpenFile {
  uint64_t size = 0;
  std::function<void(uint64_t offset, std::span<char> into)> read;
  std::function<bool()> was_written_to = [] { return false; };  // since it was opened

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

// The same, with the content that `fill` writes. That must be at least `least_size` bytes.
using WriteAt = std::function<void(uint64_t offset, std::string_view bytes)>;
void write_file_in_pieces(const fs::path& path, const std::function<void(const WriteAt&)>& fill,
                          int64_t least_size = 0);

// The steps of that, for other ways to write a file. `path` is the file's name in errors.
fs::path temporary_beside(const fs::path& path);
Descriptor create_file(const fs::path& path);
void write_at(const Descriptor& file, uint64_t offset, std::string_view bytes,
              const fs::path& path);
void sync_folder_of(const fs::path& path);

// Creates the folder if need be, and proves that it takes files. `flag` is what chose the folder.
void prepare_folder(const fs::path& folder, std::string_view flag);

// Unlike the library's, these do not throw: they are false where a path cannot be reached.
bool path_exists(const fs::path& path);
bool are_one_file(const fs::path& a, const fs::path& b);
bool is_a_folder(const fs::path& path);

// The path itself, or the nearest above it that exists.
fs::path nearest_existing(const fs::path& path);

// A path as one word of a shell command, for the commands that messages suggest.
std::string shell_word(const fs::path& path);

}  // namespace ddp
