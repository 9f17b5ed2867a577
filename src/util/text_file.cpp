#include "util/text_file.h"

#include <iconv.h>

#include "util/error.h"
#include "util/text.h"

namespace ddp {
namespace {

std::string utf8_from_utf16(std::string wide, const std::string& name) {
  std::string text(wide.size() * 3 / 2, '\0');
  char* in = wide.data();
  char* out = text.data();
  size_t left = wide.size();
  size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &in, &left, &out, &room);
    iconv_close(converter);
  }
  if (left != 0) throw bad_input("cannot read {} as UTF-16. Save it as UTF-8.", name);
  text.resize(text.size() - room);
  return text;
}

}  // namespace

std::string decode_text(std::string bytes, const std::string& name) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    bytes = utf8_from_utf16(std::move(bytes), name);
  if (constexpr std::string_view kMark = "\ufeff"; bytes.starts_with(kMark))
    bytes.erase(0, kMark.size());
  mend_line_ends(bytes);
  return bytes;
}

std::string read_text(const fs::path& path, uint64_t most_bytes) {
  const OpenFile file = open_file(path);
  const std::string name = printable(path.string());
  if (file.size > most_bytes) {
    throw bad_input("{} is over the limit of {} MB. Check that it is the file that you meant.",
                    name, most_bytes / 1'000'000);
  }
  return decode_text(file.text(0, file.size), name);
}

}  // namespace ddp
