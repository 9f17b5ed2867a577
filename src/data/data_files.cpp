#include "data/data_files.h"

#include <algorithm>
#include <functional>
#include <map>
#include <regex>

#include "data/cifar.h"
#include "data/picture_folders.h"
#include "util/error.h"
#include "util/text.h"

namespace ddp {
namespace {

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

std::string name_of(const fs::path& path) { return lower_case(path.filename().string()); }

bool is_table(const fs::path& file) {
  return name_of(file).find(".csv") != std::string::npos ||
         name_of(file).find(".tsv") != std::string::npos;
}

// Unpackers leave a file in a folder of its own name, so that is looked into too.
std::vector<fs::path> files_named(const std::vector<fs::path>& entries, const std::regex& names) {
  const auto matches = [&](const fs::path& path) { return std::regex_match(name_of(path), names); };
  std::vector<fs::path> files;
  for (const fs::path& entry : entries) {
    if (!matches(entry)) continue;
    for (const fs::path& file : is_file(entry) ? std::vector{entry} : entries_of(entry)) {
      if (is_file(file) && matches(file)) files.push_back(file);
    }
  }
  // Of several copies, the one with the plainest name.
  std::ranges::stable_sort(files, {}, [](const fs::path& file) {
    const std::string name = file.filename();
    return std::tuple(name.find("val") != std::string::npos, name.find('(') != std::string::npos,
                      name.find(".idx") != std::string::npos, file.native().size());
  });
  return files;
}

// `names` has the groups subset, split and, for IDX files, role.
DataFiles find_named(DataFiles::Kind kind, const fs::path& place,
                     const std::vector<fs::path>& entries, const std::regex& names,
                     const ReadOptions& options) {
  const std::string& wanted = options.subset;
  const size_t roles = kind == DataFiles::idx ? 2 : 1;
  std::map<std::string, std::vector<fs::path>> subsets;
  for (const fs::path& file : files_named(entries, names)) {
    const std::string name = name_of(file);
    std::smatch parts;
    std::regex_match(name, parts, names);
    const std::string subset = parts[1];
    const std::string ending = fmt::format("-{}", lower_case(wanted));
    if (!wanted.empty() && !fmt::format("-{}", subset).ends_with(ending)) continue;
    std::vector<fs::path>& paths = subsets.try_emplace(subset, 2 * roles).first->second;
    fs::path& path = paths[(parts[2] == "train" ? 0 : roles) + (parts[3] == "labels" ? 1 : 0)];
    if (path.empty()) path = file;
  }
  for (auto& [subset, paths] : subsets) {
    if (kind == DataFiles::csv && options.testing && paths[0].empty())
      std::swap(paths[0], paths[1]);
  }
  const auto is_whole = [&](const auto& entry) {
    return kind == DataFiles::csv ? !entry.second[0].empty()
                                  : std::ranges::count(entry.second, "") == 0;
  };
  const bool complete = std::ranges::any_of(subsets, is_whole);
  if (complete || kind == DataFiles::csv) std::erase_if(subsets, std::not_fn(is_whole));
  if (subsets.empty()) return {};

  DataFiles files{kind, place, subsets.begin()->second, complete};
  for (const auto& [subset, paths] : subsets) {
    files.subsets.push_back(subset);
    if (subset.empty() || subset == lower_case(wanted))
      return {kind, place, paths, complete, {subset}};
  }
  return files;
}

DataFiles find_cifar(const fs::path& place) {
  const auto found = std::ranges::count_if(kCifarBatches, [&](std::string_view name) {
    return is_file(place / name) || is_file(place / fmt::format("{}.bin", name));
  });
  return found == 0 ? DataFiles()
                    : DataFiles{DataFiles::cifar, place, {}, found == std::ssize(kCifarBatches)};
}

DataFiles find_pictures(const fs::path& place, const std::vector<fs::path>& entries, bool testing) {
  const auto first_of = [&](std::initializer_list<const char*> names) {
    for (const char* name : names) {
      for (const fs::path& entry : entries) {
        if (name_of(entry) == name && !class_folders(entry).empty()) return entry;
      }
    }
    return fs::path();
  };
  const fs::path train = first_of({"train", "training"});
  const fs::path test = first_of({"test", "testing", "val", "valid", "validation"});
  if (!train.empty()) return {DataFiles::pictures, place, {train, test}};
  if (!test.empty())
    return testing ? DataFiles{DataFiles::pictures, place, {test, ""}} : DataFiles();

  // With no split, the folders are the classes. One may be `train`, but not beside `test`.
  int classes = 0;
  for (const fs::path& entry : entries) {
    if (std::ranges::none_of(entries_of(entry), has_picture_suffix)) continue;
    if (is_for_testing(entry)) return {};
    ++classes;
  }
  return classes > 1 ? DataFiles{DataFiles::pictures, place, {place, ""}} : DataFiles();
}

DataFiles single_file(const fs::path& file) {
  std::string name = file.filename();
  if (!is_table(file)) {
    const bool is_archive = name.find(".tar") != std::string::npos || name.ends_with(".tgz");
    return is_archive ? DataFiles{DataFiles::cifar, file} : DataFiles();
  }
  const size_t train = name.rfind("train");
  const fs::path test =
      train == std::string::npos ? "" : file.parent_path() / name.replace(train, 5, "test");
  return {DataFiles::csv, file, {file, is_file(test) ? test : ""}};
}

}  // namespace

bool is_for_testing(const fs::path& path) {
  static const std::regex kNames(R"((.*[-_. ])?(test|val|valid)(ing|ation)?([-_. (].*)?)");
  const fs::path whole = path.lexically_normal();
  return std::regex_match(name_of(whole.has_filename() ? whole : whole.parent_path()), kNames);
}

DataFiles look_into(const fs::path& place, const ReadOptions& options) {
  // With what browsers add to a second download, and the dot that some unpackers put before idx.
  static const std::regex kIdx(
      R"((?:(.+)[-_.])?(train|t10k|test)[-_.](images|labels)[-_.]idx\d(?:[-_.][a-z0-9]+?)??(?: ?\(\d+\))?(?:\.gz)*)");
  static const std::regex kTable(
      R"((?:(.+)[-_. ])?(train|test|val|valid)(?:ing|ation)?(?:[-_ ]?(?:data|set))?(?: ?\(\d+\))?\.[ct]sv(?:\.gz|\.zip)?)");
  if (is_file(place)) return single_file(place);
  const std::vector<fs::path> entries = entries_of(place);
  DataFiles partial;
  for (const DataFiles& files :
       {find_named(DataFiles::idx, place, entries, kIdx, options), find_cifar(place),
        find_named(DataFiles::csv, place, entries, kTable, options)}) {
    if (files.kind != DataFiles::none && files.complete) return files;
    if (partial.kind == DataFiles::none) partial = files;
  }
  const DataFiles pictures = find_pictures(place, entries, options.testing);
  return pictures.kind != DataFiles::none ? pictures : partial;
}

fs::path lookalike_in(const fs::path& place) {
  for (const fs::path& entry : entries_of(place)) {
    const bool is_data =
        is_file(entry)
            ? is_table(entry) || has_picture_suffix(entry) || name_of(entry).ends_with(".zip")
            : std::ranges::any_of(entries_of(entry), has_picture_suffix) ||
                  find_cifar(entry).kind != DataFiles::none || is_for_testing(entry);
    if (is_data) return entry;
  }
  return {};
}

}  // namespace ddp
