#include "app/data/formats/named_files.h"

#include <algorithm>
#include <map>
#include <utility>

#include "app/util/strings.h"

namespace ddp {

std::optional<Split> split_in(std::string_view name) {
  static const std::map<std::string, Split> kSplits{
      {"train", Split::train},    {"training", Split::train},   {"trainset", Split::train},
      {"val", Split::validation}, {"valid", Split::validation}, {"validation", Split::validation},
      {"test", Split::test},      {"testing", Split::test},     {"testset", Split::test}};
  std::optional<Split> last;
  std::string word;
  for (const char c : lower_case(name) + ' ') {
    if (c >= 'a' && c <= 'z') {
      word += c;
      continue;
    }
    if (kSplits.contains(word)) last = kSplits.at(word);
    word.clear();
  }
  return last;
}

Match NamedFiles::as_match(Format format, const File& place,
                           const std::function<Contents(const NamedFiles&)>& read) const {
  const auto samples = [files = *this, place, read] {
    if (files.choices.size() > 1) {
      throw bad_input("{} holds several data sets: {}. Pick one with --subset.", place.shown(),
                      printable(fmt::format("{}", fmt::join(files.choices, ", "))));
    }
    Contents contents = read(files);
    for (const SplitFiles* split : {&files.train, &files.validation, &files.test}) {
      if (split->images) contents.sources.push_back(*split->images);
      if (split->labels) contents.sources.push_back(*split->labels);
    }
    return contents;
  };
  return {format, place, samples, is_complete};
}

std::optional<NamedFiles> find_named_files(
    const File& place, const ReadOptions& options,
    const std::function<std::optional<FileRole>(const std::string&)>& role_of_name,
    const std::function<bool(const NamedFiles&)>& is_complete) {
  // An archive's names can be long enough for std::regex to overflow the stack.
  const auto role_of = [&](const File& file) {
    return file.name().size() > 255 ? std::nullopt : role_of_name(lower_case(file.name()));
  };
  std::vector<std::pair<File, FileRole>> found;
  for (const File& entry : place.entries()) {
    if (!role_of(entry)) continue;
    // Unpackers leave a file in a folder of its own name.
    for (const File& file : entry.is_file() ? std::vector{entry} : entry.entries()) {
      const std::optional<FileRole> role = role_of(file);
      if (role && file.is_file()) found.emplace_back(file, *role);
    }
  }
  // Among copies of a file, the one with the plainest name comes first, and is used.
  std::ranges::stable_sort(found, {}, [](const auto& entry) {
    const std::string name = entry.first.name();
    return std::tuple(name.find('(') != std::string::npos, name.find(".idx") != std::string::npos,
                      entry.first.path().size());
  });

  const std::string wanted = lower_case(options.subset);
  std::map<std::string, NamedFiles> subsets;
  for (const auto& [file, role] : found) {
    if (!wanted.empty() && !('-' + role.subset).ends_with('-' + wanted)) continue;
    NamedFiles& files = subsets[role.subset];
    SplitFiles& split = role.split == Split::train  ? files.train
                        : role.split == Split::test ? files.test
                                                    : files.validation;
    std::optional<File>& slot = role.is_labels ? split.labels : split.images;
    if (!slot) slot = file;
  }
  for (auto& [subset, files] : subsets) {
    if (options.testing && !files.train.images && !files.train.labels) {
      std::swap(files.train, files.test.images ? files.test : files.validation);
      files.validation = {};
    }
    files.subset = subset;
    files.is_complete = is_complete(files);
  }
  if (std::ranges::any_of(subsets, [](const auto& entry) { return entry.second.is_complete; }))
    std::erase_if(subsets, [](const auto& entry) { return !entry.second.is_complete; });
  if (subsets.empty()) return std::nullopt;
  if (subsets.contains(wanted)) return subsets.at(wanted);
  NamedFiles first = subsets.begin()->second;
  for (const auto& [subset, files] : subsets) first.choices.push_back(subset);
  return first;
}

}  // namespace ddp
