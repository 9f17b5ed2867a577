#pragma once

#include <functional>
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

// From the start of a file's content, and the most that its packing could hold: the size to expect.
using ExpectedSize = std::function<double(std::string_view head, double possible)>;

// A file's first bytes tell whether it is gzipped. One that packs unusually well may be a bomb: it
// is refused if it outgrows the expected size, or without one 200 times its own.
Bytes read_unpacked(const fs::path& path, const ExpectedSize& expected = {});

// The files in a tar archive, by their names without folders.
std::map<std::string, Bytes> tar_members(const Bytes& archive, const fs::path& path);

// What servers and proxies send in place of a file.
bool is_web_page(std::string_view bytes);

}  // namespace ddp
