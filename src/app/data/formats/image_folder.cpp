// A folder for each class, as torchvision's ImageFolder takes them; alone, or within a folder for
// each split.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "app/data/formats/folder_listing.h"

namespace ddp {
namespace {

Match match_of(const File& place, const SplitFolders& layout, const ReadOptions& options) {
  return {Format::image_folder, place, [=] { return list_images(layout, options); }};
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
