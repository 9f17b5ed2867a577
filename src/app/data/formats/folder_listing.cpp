#include "app/data/formats/folder_listing.h"

#include <algorithm>

#include "app/data/bad_files.h"
#include "app/data/class_order.h"
#include "app/data/csv_rows.h"
#include "engine/core/log.h"
#include "engine/core/memory.h"
#include "engine/core/text.h"

namespace ddp {
namespace {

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
    contents_.sources.push_back(file);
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
        contents_.sources.push_back(entry);
      } else if (!entry.is_file() && !entry.is_folder()) {
        warn(entry, "is a link that leads nowhere, and is no class");
      }
    }
    const std::vector<File> entries = folders_in(split);
    if (entries.size() > kMostClasses)
      throw bad_input("{} has over {} classes. Use fewer.", split.shown(), kMostClasses);
    const bool has_folders = std::ranges::any_of(
        entries, [](const File& entry) { return entry.is_folder() && has_images(entry); });
    for (const File& entry : entries) {
      if (has_folders && !entry.is_folder()) {
        warn(entry, "is not used, since the classes are the folders beside it");
        continue;
      }
      contents_.sources.push_back(entry);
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
    names = in_class_order(names, order);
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
      if (!file.name().ends_with("annotations.txt")) continue;
      contents_.sources.push_back(file);
      return annotated(classes[0].second, file);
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

}  // namespace

Contents list_images(const SplitFolders& layout, const ReadOptions& options) {
  return Lister().list(layout, options);
}

}  // namespace ddp
