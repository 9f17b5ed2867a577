// What Python's json.dumps writes, and Megatron reads, is more than JSON.
#pragma once

#include <string>
#include <string_view>

namespace ddp {

// The line with a number for each NaN and Infinity. Half a surrogate pair becomes U+FFFF, which no
// vocabulary has either. Refuses a line whose values would take too much memory.
std::string strict_json(std::string_view line);

}  // namespace ddp
