// For the formats whose files are told apart by their names.
#pragma once

#include "app/data/formats/format.h"

namespace ddp {

enum class Split { train, validation, test };

// The split that a word of the name gives, as in "Training", "seg_test" or "val2017".
std::optional<Split> split_in(std::string_view name);

// What a file's name says of it.
struct FileRole {
  std::string subset;  // as "emnist-letters"
  Split split;
  bool is_labels = false;
};

struct SplitFiles {
  std::optional<File> images;  // or the table
  std::optional<File> labels;

  bool has_both() const { return images && labels; }
};

struct NamedFiles {
  SplitFiles train;
  SplitFiles validation;
  SplitFiles test;
  std::string subset;
  bool is_complete = true;
  std::vector<std::string> choices;  // the subsets, if the user has yet to pick one

  // The match's samples() calls `read`, or asks for a --subset if there are several `choices`.
  Match as_match(Format format, const File& place,
                 const std::function<Contents(const NamedFiles&)>& read) const;
};

// `role_of_name` gets names in lower case. For `eval`, a test set alone takes the training set's
// place.
std::optional<NamedFiles> find_named_files(
    const File& place, const ReadOptions& options,
    const std::function<std::optional<FileRole>(const std::string&)>& role_of_name,
    const std::function<bool(const NamedFiles&)>& is_complete);

}  // namespace ddp
