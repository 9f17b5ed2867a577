// The one way to read text that a person or another program has saved.
#pragma once

#include "engine/core/files.h"

namespace ddp {

// The text as UTF-8, without a byte-order mark, and with a line feed at the end of each line.
// UTF-16 is known by its mark. Other bytes stay as they are. `name` is for the error.
std::string decode_text(std::string bytes, const std::string& name);

// The same for a whole file, which is refused if it has more than `most_bytes`.
std::string read_text(const fs::path& path, uint64_t most_bytes);

// The steps of decode_text(), for text that is too large to copy.
bool has_utf16_mark(std::string_view bytes);
std::string utf8_from_utf16(std::string_view wide, const std::string& name);
std::string_view without_byte_order_mark(std::string_view text);

}  // namespace ddp
