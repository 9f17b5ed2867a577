#include "app/data/search.h"

#include <algorithm>
#include <deque>

#include "app/data/formats/folder_layout.h"
#include "app/util/strings.h"

namespace ddp {
namespace {

// The search is bounded, so that a home folder is refused in good time.
constexpr int kMostLevels = 6;
constexpr int kMostPlaces = 2000;

}  // namespace

std::vector<Match> search_within(const std::vector<File>& entries, const ReadOptions& options) {
  std::deque<std::pair<File, int>> places;
  const auto add = [&](const std::vector<File>& found, int level) {
    for (const File& entry : folders_among(found)) {
      if (places.size() == kMostPlaces) return;
      if (entry.is_folder() || !is_table(entry.name())) places.emplace_back(entry, level);
    }
  };
  add(entries, 1);
  std::vector<Match> matches;
  for (size_t i = 0; i < places.size(); ++i) {
    const int level = places[i].second;
    const File place = places[i].first.opened();
    std::vector<Match> own = recognise(place, options);
    if (own.empty()) {
      if (auto nested = recognise_nested_classes(place, options)) own.push_back(std::move(*nested));
    }
    if (!own.empty()) {
      matches.push_back(std::ranges::max(own, {}, &Match::is_complete));  // the first complete one
    } else if (level < kMostLevels) {
      add(place.entries(), level + 1);
    }
  }
  return matches;
}

std::string nothing_recognised(const File& data_dir, const std::vector<File>& entries) {
  std::vector<std::string> names;
  names.reserve(entries.size());
  for (const File& entry : entries) names.push_back(entry.name() + (entry.is_folder() ? "/" : ""));
  return fmt::format(
      "{} holds {}, and no data set that can be read. Expected, there or in a zip or tar archive:\n"
      "  images in a folder for each class, as train/cat/1.jpg or just cat/1.jpg\n"
      "  WebDataset shards, as train-0000.tar with KEY.jpg and KEY.cls\n"
      "  train.csv; for a table of another name, make that file the --data_dir\n"
      "  an .npz with x_train and y_train, or train_images and train_labels\n"
      "  IDX files, as train-images-idx3-ubyte, or CIFAR-10's batches\n"
      "Lay the files out so, within {} levels and {} folders of the --data_dir.",
      data_dir.shown(), names.empty() ? "nothing" : some_of(names), kMostLevels, kMostPlaces);
}

bool holds_anything(const File& entry) {
  if (!entry.is_folder() || entry.is_member()) return true;
  std::error_code error;
  for (fs::recursive_directory_iterator next(entry.path(), error), end; !error && next != end;
       next.increment(error)) {
    if (next->path().filename().string().starts_with('.')) {
      next.disable_recursion_pending();
    } else if (next->is_symlink(error) || !next->is_directory(error)) {
      return true;
    }
  }
  return static_cast<bool>(error);
}

}  // namespace ddp
