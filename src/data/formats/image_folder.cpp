// A folder for each class, as torchvision's ImageFolder takes them; alone, or within a folder for
// each split. An archive may stand for any of those folders.
#include <algorithm>
#include <map>
#include <set>

#include "data/bad_files.h"
#include "data/csv_rows.h"
#include "data/formats/named_files.h"
#include "util/log.h"
#include "util/memory.h"
#include "util/text.h"

namespace ddp {
namespace {

constexpr size_t kMostFiles = 1 << 25;

bool is_image_file(const File& file) { return !file.is_folder() && is_image(file.name()); }

// Nothing, for a folder that may not be read: it need not be the data's. If it is, listing says so.
std::vector<File> glance_into(const File& folder) {
  try {
    return folder.entries_with_hidden();
  } catch (const Error&) {
    return {};
  }
}

// With the archives that have not been unpacked beside themselves.
std::vector<File> folders_in(const File& folder) {
  std::vector<File> entries = glance_into(folder);
  std::set<std::string> unpacked;
  for (const File& entry : entries) {
    if (entry.is_folder()) unpacked.insert(entry.name());
  }
  std::erase_if(entries, [&](const File& entry) {
    return entry.name().starts_with('.') ||
           (!entry.is_folder() && (!entry.is_archive() || unpacked.contains(entry.stem())));
  });
  return entries;
}

// At most `depth` folders further down.
// NOLINTNEXTLINE(misc-no-recursion)
bool has_images(const File& folder, int depth, size_t& budget) {
  const std::vector<File> entries = glance_into(folder);
  if (std::ranges::any_of(entries, is_image_file)) return true;
  for (const File& entry : entries) {
    if (depth == 0 || budget == 0) break;
    if (entry.is_folder() && has_images(entry, depth - 1, --budget)) return true;
  }
  return false;
}

bool has_images(const File& folder, int depth = kMostDepth) {
  size_t budget = 1000;  // of folders, as links can make a loop
  return has_images(folder, depth, budget);
}

// An archive is a class if it holds just images, perhaps in one folder.
bool is_class(const File& entry) {
  if (entry.is_folder()) return has_images(entry);
  const File members = entry.opened();
  const std::vector<File> folders = folders_in(members);
  return folders.empty() ? has_images(members, 0)
                         : folders.size() == 1 && has_images(folders[0], 0);
}

bool has_classes(const File& folder, int least = 1) {
  std::vector<File> entries = folders_in(folder);
  // Folders first, so that an archive beside them stays shut.
  std::stable_partition(entries.begin(), entries.end(), std::mem_fn(&File::is_folder));
  return std::ranges::any_of(entries,
                             [&](const File& entry) { return is_class(entry) && --least == 0; });
}

// Past the folders that unpackers add, as in train/train/cat.
File unwrapped(const File& split) {
  File folder = split.opened();
  for (int depth = 0; depth < kMostDepth; ++depth) {
    const std::vector<File> inner = folders_in(folder);
    if (inner.size() != 1 || has_images(inner[0], 0)) break;
    if (inner[0].name() != folder.name() && inner[0].name() != split.stem() &&
        !has_classes(inner[0], 2))
      break;
    folder = inner[0];
  }
  return folder;
}

struct SplitFolders {
  std::map<Split, File> splits;
  std::vector<File> others;  // folders beside them
  bool is_unwrapped = false;
};

// "test tube" and "valid" may be classes, but then they hold images and not classes.
SplitFolders find_splits(const File& place) {
  SplitFolders layout;
  std::vector<File> folders = folders_in(place);
  std::ranges::stable_sort(folders, {}, [](const File& folder) { return folder.stem().size(); });
  for (const File& entry : folders) {
    const std::optional<Split> split = split_in(entry.stem());
    if (split && !layout.splits.contains(*split) && !is_table(entry.name())) {
      const File folder = unwrapped(entry);
      const bool is_one_word =
          std::ranges::all_of(entry.stem(), [](uint8_t c) { return std::isalpha(c) != 0; });
      if (is_one_word ? has_classes(folder) : !has_images(folder, 0) && has_classes(folder, 2)) {
        layout.splits.emplace(*split, folder);
        layout.is_unwrapped |= folder.path() != entry.path();
        continue;
      }
    }
    layout.others.push_back(entry);
  }
  return layout;
}

using Classes = std::vector<std::pair<File, std::vector<File>>>;  // each one's folder and images

class Lister {
 public:
  Contents list(const SplitFolders& layout, const ReadOptions& options) && {
    const File& train = layout.splits.at(Split::train);
    Classes classes = classes_in(train);
    number(classes, options.class_order);
    contents_.train = take_samples(classes);
    for (const auto& [split, folder] : layout.splits) {
      if (split == Split::train) continue;
      (split == Split::test ? contents_.test : contents_.validation) = test_samples(folder);
    }
    for (const File& folder : layout.others) {
      if (!has_images(folder, 2) && !split_in(folder.stem())) continue;
      warn(folder, has_classes(folder)
                       ? "is not used: there is one folder each for train, val and test"
                       : "has no folders of classes, and is not used");
    }
    if (classes.size() == 1 && !options.testing) warn(classes[0].first, "is the only class");
    if (strays_ > 0) {
      contents_.remarks.push_back(
          fmt::format("ignored {}, such as {}: images lie in their class's folder, and end in "
                      ".jpg, .jpeg, .png, .bmp, .ppm, .pgm, .tif, .tiff or .webp",
                      count_of(strays_, "file"), first_stray_));
    }
    contents_.is_test_set = is_for_testing(train);
    contents_.was_read_otherwise |= layout.is_unwrapped;
    return std::move(contents_);
  }

 private:
  void warn(const File& file, const char* what) {
    contents_.remarks.push_back(fmt::format("warning: {} {}", file.path(), what));
  }

  void ignore(const File& file) {
    if (strays_++ == 0) first_stray_ = file.path();
  }

  // NOLINTNEXTLINE(misc-no-recursion)
  void collect(const File& folder, int depth, std::vector<File>& images) {
    if (depth > kMostDepth) {
      throw bad_input("{} lies more than {} folders deep. Is there a link that makes a loop?",
                      folder.shown(), kMostDepth);
    }
    for (const File& entry : folder.entries_with_hidden()) {
      const std::string name = entry.name();
      if (++seen_ > kMostFiles) {
        throw bad_input("there are more than {} files, by {}. Use fewer.", kMostFiles,
                        folder.shown());
      }
      if (seen_ % 4096 == 0)
        require_memory(512.0 * static_cast<double>(seen_), "the list of images");
      const size_t before = images.size();
      if (entry.is_folder()) {
        collect(entry, depth + 1, images);
      } else if (is_image(name)) {
        images.push_back(entry);
        const std::string suffix = lower_case(name.substr(name.rfind('.')));
        contents_.was_read_otherwise |=
            depth > 3 || (suffix != ".png" && !suffix.starts_with(".jp"));
      } else if (!name.starts_with('.')) {
        ignore(entry);
      }
      contents_.was_read_otherwise |= name.starts_with('.') && images.size() > before;
    }
  }

  Classes classes_in(const File& split) {
    Classes classes;
    for (const File& entry : split.entries_with_hidden()) {
      if (entry.name().starts_with('.')) {
        if (has_images(entry, 0)) warn(entry, "is hidden, and is no class");
      } else if (is_image_file(entry)) {
        ignore(entry);
      } else if (!entry.is_file() && !entry.is_folder()) {
        warn(entry, "is a link that leads nowhere, and is no class");
      }
    }
    const std::vector<File> entries = folders_in(split);
    const bool has_folders = std::ranges::any_of(
        entries, [](const File& entry) { return entry.is_folder() && has_images(entry); });
    for (const File& entry : entries) {
      if (has_folders && !entry.is_folder()) {
        warn(entry, "is not used, since the classes are the folders beside it");
        continue;
      }
      std::vector<File> images;
      if (entry.is_folder() || is_class(entry)) collect(entry.opened(), 0, images);
      images.empty()
          ? warn(entry, entry.is_folder() ? "has no image, and is no class"
                                          : "is no archive of one class, and is not used")
          : void(classes.emplace_back(entry, std::move(images)));
    }
    return classes;
  }

  // The samples' order stays the natural one, and with it the part that is held out.
  void number(const Classes& classes, const std::string& order) {
    std::vector<std::string>& names = contents_.class_names;
    BadFiles bad;
    for (const auto& entry : classes) {
      const File& folder = entry.first;
      names.push_back(folder.stem());
      bad.attempt(names.size(), [&] {
        if (!is_utf8(names.back()))
          throw bad_input("the name of {} is not UTF-8. Rename it.", folder.shown());
      });
    }
    bad.throw_if_any();
    if (names.size() > kMostClasses)
      throw bad_input("there are over {} classes. Use fewer.", kMostClasses);
    if (order == "torchvision") std::ranges::sort(names);
    for (const std::string& name : names) labels_.emplace(name, labels_.size());
  }

  SampleList take_samples(Classes& classes) const {
    SampleList samples;
    size_t count = 0;
    for (const auto& entry : classes) count += entry.second.size();
    samples.files.reserve(count);
    std::vector<int32_t> labels;
    BadFiles bad;
    for (size_t i = 0; i < classes.size(); ++i) {
      bad.attempt(i, [&] {
        const File& folder = classes[i].first;
        std::vector<File> images = std::move(classes[i].second);
        const auto label = labels_.find(folder.stem());
        if (label == labels_.end()) {
          throw bad_input(
              "{} is a class that the training set lacks. Name the folders alike, or remove it.",
              folder.shown());
        }
        std::ranges::move(images, std::back_inserter(samples.files));
        labels.resize(samples.files.size(), label->second);
      });
    }
    bad.throw_if_any();
    samples.set.set_labels(std::move(labels));
    return samples;
  }

  SampleList test_samples(const File& split) {
    Classes classes = classes_in(split);
    if (classes.size() != 1 || labels_.contains(classes[0].first.stem()))
      return take_samples(classes);
    for (const File& file : split.entries()) {
      if (file.name().ends_with("annotations.txt")) return annotated(classes[0].second, file);
    }
    warn(classes[0].first,
         "is no class of the training set, so its images have no labels and are not used");
    return {};
  }

  // As Tiny ImageNet's: each line has an image's name, and then its class.
  SampleList annotated(const std::vector<File>& images, const File& annotations) const {
    std::map<std::string, int32_t> label_of;
    CsvRows rows(annotations);
    for (Cells row; rows.next(row);) {
      if (!is_image(row[0])) continue;  // a title or a header
      const auto label = labels_.find(std::string(row.size() > 1 ? row[1] : ""));
      if (label == labels_.end())
        throw rows.bad_row("no class of the training set after the image's name. Put one there");
      if (label_of.emplace(row[0], label->second).first->second != label->second)
        throw rows.bad_row("a second class for its image. Keep one");
    }
    std::vector<int32_t> labels;
    BadFiles bad;
    for (size_t i = 0; i < images.size(); ++i) {
      bad.attempt(i, [&] {
        const auto label = label_of.find(images[i].name());
        if (label == label_of.end()) {
          throw bad_input("{} has no line in {}. Add its name and class, or remove it.",
                          images[i].shown(), annotations.shown());
        }
        labels.push_back(label->second);
      });
    }
    bad.throw_if_any();
    SampleList samples{.files = images};
    samples.set.set_labels(std::move(labels));
    return samples;
  }

  Contents contents_;
  std::map<std::string, int32_t> labels_;
  size_t seen_ = 0;
  int strays_ = 0;
  std::string first_stray_;
};

Match match_of(const File& place, const SplitFolders& layout, const ReadOptions& options) {
  const auto samples = [=] {
    Contents contents = Lister().list(layout, options);
    for (const File& entry : place.entries()) {
      if (entry.is_file() && is_table(entry.name()))
        contents.remarks.push_back(entry.path() + " is not used: the folders give the classes");
    }
    return contents;
  };
  return {Format::image_folder, place, samples};
}

// Not where the folders are splits without classes, or whole data sets.
bool are_classes(const std::vector<File>& folders) {
  std::set<Split> splits;
  size_t others = 0;
  for (const File& folder : folders) {
    const std::string name = folder.stem();
    const std::optional<Split> split = split_in(name);
    split ? void(splits.insert(*split)) : void(++others);
    if (folder.is_folder() && !has_images(folder, 0) &&
        find_splits(folder).splits.contains(Split::train))
      return false;
  }
  if (others == 0) return splits.size() == 1 && folders.size() > 1;  // as valid and not_valid
  return splits.size() < 2 || !splits.contains(Split::train) || others > 2;
}

}  // namespace

std::optional<Match> recognise_image_folder(const File& place, const ReadOptions& options) {
  SplitFolders layout = find_splits(place);
  if (const auto train = layout.splits.find(Split::train); train != layout.splits.end()) {
    // Beside cars and ships, a train is a class.
    const bool is_a_class = layout.splits.size() == 1 && !has_classes(train->second, 2) &&
                            std::ranges::any_of(layout.others, [](const File& folder) {
                              return has_images(folder, 1);
                            });
    return is_a_class ? std::nullopt : std::optional(match_of(place, layout, options));
  }
  if (!layout.splits.empty() && options.testing)
    return match_of(place, {{{Split::train, layout.splits.rbegin()->second}}, {}}, options);

  std::vector<File>& folders = layout.others;
  std::erase_if(folders, [](const File& folder) { return !has_images(folder, 1); });
  const auto plain =
      std::ranges::count_if(folders, [](const File& folder) { return has_images(folder, 0); });
  if (!layout.splits.empty() || plain < 2 || !are_classes(folders)) return std::nullopt;
  return match_of(place, {{{Split::train, place}}, {}}, options);
}

std::optional<Match> recognise_nested_classes(const File& place, const ReadOptions& options) {
  std::vector<File> folders = folders_in(place);
  if (folders.size() < 2 && !options.testing) return std::nullopt;
  std::erase_if(folders, std::not_fn(is_class));
  // A model may be tested on one class, but a lone folder of folders is a level too high.
  const bool is_enough =
      folders.size() > 1 || (options.testing && folders.size() == 1 && has_images(folders[0], 0));
  if (!is_enough || !are_classes(folders) || find_splits(place).splits.size() > 1)
    return std::nullopt;
  const auto deeper =
      std::ranges::find_if(folders, [](const File& folder) { return has_classes(folder, 2); });
  const std::string remark =
      deeper == folders.end()
          ? ""
          : fmt::format(
                "warning: all the folders in {} are taken as one class, as torchvision takes them. "
                "If they are the classes, make that the --data_dir",
                deeper->path());
  Match match = match_of(place, {{{Split::train, place}}, {}}, options);
  match.samples = [list = match.samples, remark] {
    Contents contents = list();
    if (!remark.empty()) contents.remarks.push_back(remark);
    return contents;
  };
  return match;
}

}  // namespace ddp
