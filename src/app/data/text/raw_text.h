#pragma once

#include "engine/core/files.h"

namespace ddp {

// A file of text or JSON lines, read a piece at a time.
class RawText {
 public:
  // Refuses a file that is something else.
  explicit RawText(const fs::path& path);

  const std::string& name() const { return name_; }  // safe to print
  bool is_json() const { return is_json_; }
  int64_t left() const { return static_cast<int64_t>(file_.size - offset_); }  // bytes
  int64_t line_number() const { return line_number_; }                         // of the next line

  // The next megabyte or so of whole lines, as decode_text() gives them.
  std::string take_lines();

 private:
  std::string name_;
  OpenFile file_;
  bool is_json_;
  uint64_t offset_ = 0;
  int64_t line_number_ = 1;
};

}  // namespace ddp
