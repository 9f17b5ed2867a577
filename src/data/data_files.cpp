#include "data/data_files.h"

#include <algorithm>
#include <functional>
#include <map>
#include <regex>
#include <set>

#include "data/cifar.h"
#include "data/csv.h"
#include "data/idx.h"
#include "data/picture_folders.h"
#include "data/sampler.h"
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

bool is_for_testing(const fs::path& path) {
  static const std::regex kNames(R"((.*[-_. ])?(test|val|valid)(ing|ation)?([-_. (].*)?)");
  const fs::path whole = path.lexically_normal();
  return std::regex_match(name_of(whole.has_filename() ? whole : whole.parent_path()), kNames);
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

// A slip in one label can make thousands of classes.
void remark_on_labels(Splits& data) {
  const std::set<int32_t> known(data.train.labels.get(),
                                data.train.labels.get() + data.train.count);
  const auto strangers =
      std::count_if(data.test.labels.get(), data.test.labels.get() + data.test.count,
                    [&](int32_t label) { return !known.contains(label); });
  if (data.train.classes > 2 * std::ssize(known) + 10) {
    data.remarks.push_back(
        fmt::format("warning: the labels go up to {}, but only {} of those classes have an image",
                    data.train.classes - 1, known.size()));
  }
  if (strangers > 0) {
    data.remarks.push_back(fmt::format(
        "warning: {} of the test images are of classes that no training image has", strangers));
  }
}

// A file of fractions may by chance hold only 0 and 1.
void scale_alike(Splits& data) {
  if (!data.train.from_fractions && !data.test.from_fractions) return;
  data.remarks.emplace_back("the pixels are fractions from 0 to 1, and were scaled to 0 to 255");
  for (Dataset* part : {&data.train, &data.test}) {
    const Dataset old = *part;
    if (old.from_fractions ||
        std::any_of(old.image(0), old.image(old.count), [](int p) { return p > 1; }))
      continue;
    std::transform(old.image(0), old.image(old.count), part->allocate_pixels(),
                   [](int p) { return p * 255; });
  }
}

// The same images whatever the seed, so that `eval` tests on them too.
void hold_out_test_set(Splits& data, const fs::path& place) {
  const int count = data.train.count;
  if (count < 2) throw bad_input("{} has one image and no test set. Add more.", place.string());
  const Partition parts = hold_out((count + 9) / 10, count, /*seed=*/UINT64_MAX);
  data.test = data.train.subset(parts.validation);
  data.train = data.train.subset(parts.train);
  data.remarks.push_back(fmt::format(
      "there is no test set with labels, so {} of the {} training images are held out as one",
      data.test.count, count));
}

Splits read_idx_files(const DataFiles& files) {
  const std::vector<fs::path>& paths = files.paths;
  const std::string subset = files.subsets.at(0);
  for (size_t i = 0; i < paths.size(); ++i) {
    if (!paths[i].empty()) continue;
    throw bad_input(
        "{}{} is missing (with or without .gz). Copy it there, or download the whole set into "
        "another --data_dir.",
        (files.place / (subset.empty() ? "" : subset + "-")).string(), kIdxNames[i]);
  }
  Splits data{read_idx(paths[0], paths[1]), read_idx(paths[2], paths[3])};
  const auto size = [](const Dataset& d) { return std::vector{d.channels, d.height, d.width}; };
  if (size(data.train) != size(data.test)) {
    throw bad_input("{} has images of {} and {} of {}. Take all four files from one data set.",
                    paths[0].string(), fmt::join(size(data.train), "x"), paths[2].string(),
                    fmt::join(size(data.test), "x"));
  }
  return data;
}

}  // namespace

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

Splits DataFiles::read(const ReadOptions& options) const {
  if (subsets.size() > 1) {
    throw bad_input("{} holds several data sets: {}. Pick one with --subset.", place.string(),
                    fmt::join(subsets, ", "));
  }
  Splits data = kind == idx     ? read_idx_files(*this)
                : kind == cifar ? read_cifar(place)
                : kind == csv   ? read_csv(paths[0], paths[1], options)
                                : read_picture_folders(paths[0], paths[1], options);
  if (!subsets.empty() && subsets[0].starts_with("emnist")) {
    data.remarks.emplace_back(
        "EMNIST's images are stored transposed, and are used so, as in torchvision. Transpose what "
        "you give `predict`");
  }
  scale_alike(data);
  if (data.test.count == 0 && options.testing && is_for_testing(paths[0])) data.test = data.train;
  if (data.test.count == 0) hold_out_test_set(data, place);
  remark_on_labels(data);
  for (const std::vector<int>& size = options.image_size;
       Dataset * part : {&data.train, &data.test}) {
    if (size.empty() || size == std::vector{part->height, part->width}) continue;
    if (part->height > 1 || part->width != size[0] * size[1])
      *part = resized(*part, size[0], size[1]);
    part->height = size[0];  // rows that were stored flat just take the shape
    part->width = size[1];
  }
  return data;
}

}  // namespace ddp
