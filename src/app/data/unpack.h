#pragma once

#include <functional>
#include <memory>

#include "engine/core/error.h"
#include "engine/core/files.h"

namespace ddp {

constexpr double kBestDeflateRatio = 1032;

// Bytes and what keeps them alive.
struct Bytes {
  std::shared_ptr<const void> owner;
  std::string_view view;
};

Bytes owned(std::string bytes);

// As UTF-8. `name` is for the error.
Bytes text_of(const Bytes& bytes, const std::string& name);

// `cause` continues the file's name, as "is empty" does.
Error bad_file(const std::string& path, const std::string& cause);

bool is_gzip(std::string_view bytes);

// From the start of a file's content, and the most that its packing could hold: the size to expect.
using ExpectedSize = std::function<double(std::string_view head, double possible)>;

// A file's first bytes tell whether it is gzipped. One that packs unusually well may be a bomb: it
// is refused if it outgrows the expected size, or without one 200 times its own.
Bytes gunzipped(const Bytes& file, const std::string& path, const ExpectedSize& expected = {});

// What servers and proxies send in place of a file.
bool is_web_page(std::string_view bytes);

}  // namespace ddp
