#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace ddp {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path);

// Writes a temporary file, syncs it and renames it: `path` is always whole, old or new.
void write_file(const fs::path& path, std::string_view bytes);

// Creates the folder if need be, and proves that it takes files. `flag` is what chose the folder.
void prepare_folder(const fs::path& folder, std::string_view flag);

// A path as one word of a shell command, for the commands that messages suggest.
std::string shell_word(const fs::path& path);

}  // namespace ddp
