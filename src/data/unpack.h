#pragma once

#include <map>
#include <memory>

#include "util/error.h"
#include "util/files.h"

namespace ddp {

// Bytes and what keeps them alive.
struct Bytes {
  std::shared_ptr<const void> owner;
  std::string_view view;
};

// `cause` continues the file's name, as "is empty" does.
Error bad_file(const fs::path& path, const std::string& cause);

// A file's first bytes tell whether it is gzipped.
Bytes read_unpacked(const fs::path& path);

// The files in a tar archive, by their names without folders.
std::map<std::string, Bytes> tar_members(const Bytes& archive, const fs::path& path);

// Zeroed memory for a data set. Only the pages that are touched take room.
std::shared_ptr<char> allocate_pages(size_t size);

// What servers and proxies send in place of a file.
bool is_web_page(std::string_view bytes);

}  // namespace ddp
