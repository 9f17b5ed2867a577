#include "data/picture_folders.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "data/image.h"
#include "util/error.h"
#include "util/log.h"
#include "util/memory.h"
#include "util/text.h"

namespace ddp {
namespace {

// Calls work(i) on all the process's CPUs. Throws the error of the lowest i that has one.
void in_parallel(size_t count, const std::function<void(size_t)>& work) {
  cpu_set_t cpus;
  const int threads = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::map<size_t, std::exception_ptr> errors;
  const auto take_turns = [&] {
    for (size_t i = 0; (i = next++) < count;) {
      try {
        work(i);
      } catch (...) {
        next = count;
        const std::lock_guard lock(mutex);
        errors[i] = std::current_exception();
      }
    }
  };
  std::vector<std::jthread> team(threads);
  for (std::jthread& thread : team) thread = std::jthread(take_turns);
  team.clear();
  if (!errors.empty()) std::rethrow_exception(errors.begin()->second);
}

// Stops once visit(file) returns true. The depth is limited, since links can make a loop.
// NOLINTBEGIN(misc-no-recursion)
bool visit_files(const fs::path& folder, const std::function<bool(const fs::path&)>& visit,
                 int depth = 3) {
  return std::ranges::any_of(entries_of(folder), [&](const fs::path& entry) {
    std::error_code unreadable;
    if (has_picture_suffix(entry) || !fs::is_directory(entry, unreadable)) return visit(entry);
    return depth > 0 && visit_files(entry, visit, depth - 1);
  });
}
// NOLINTEND(misc-no-recursion)

struct Listing {
  std::vector<fs::path> files;
  std::vector<int32_t> labels;
};

Listing list_pictures(const fs::path& folder, const std::vector<std::string>& classes,
                      int& strays) {
  Listing listing;
  for (const fs::path& own : class_folders(folder)) {
    const auto label = std::ranges::find(classes, own.filename().string()) - classes.begin();
    if (label == std::ssize(classes)) {
      throw bad_input(
          "{} is a class that the training set lacks. Name the folders alike, or remove it.",
          own.string());
    }
    visit_files(own, [&](const fs::path& file) {
      has_picture_suffix(file) ? listing.files.push_back(file) : void(++strays);
      return false;
    });
    listing.labels.resize(listing.files.size(), static_cast<int32_t>(label));
  }
  return listing;
}

struct MeetsColour {};

// `like` has the size and the channels. `first` is the file that gave the size, if one did.
Dataset decode_all(const Listing& listing, Dataset like, const fs::path& first) {
  if (listing.files.empty()) return {};
  like.set_labels(listing.labels);
  require_memory(static_cast<double>(like.pixel_count()),
                 listing.files[0].parent_path().parent_path());
  uint8_t* pixels = like.allocate_pixels();
  in_parallel(listing.files.size(), [&](size_t i) {
    Image picture = read_image(listing.files[i]);
    if (picture.channels > like.channels) throw MeetsColour();
    if (!first.empty() && (picture.height != like.height || picture.width != like.width)) {
      throw bad_input("{} is {}x{} and {} is {}x{}. Give an --image-size to resize all to.",
                      listing.files[i].string(), picture.height, picture.width, first.string(),
                      like.height, like.width);
    }
    picture = with_channels(resized(std::move(picture), like.height, like.width), like.channels);
    std::ranges::copy(picture.pixels, pixels + i * like.features());
  });
  return like;
}

}  // namespace

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code unreadable;
  for (const fs::path& entry : fs::directory_iterator(folder, unreadable)) {
    const std::string name = entry.filename();
    if (!name.starts_with('.') && name != "__MACOSX") entries.push_back(entry);
  }
  std::ranges::sort(entries, in_natural_order, &fs::path::native);
  return entries;
}

bool has_picture_suffix(const fs::path& file) {
  const std::string suffix = lower_case(file.extension().string());
  return suffix == ".png" || suffix == ".jpg" || suffix == ".jpeg";
}

std::vector<fs::path> class_folders(const fs::path& folder) {
  std::vector<fs::path> folders = entries_of(folder);
  std::erase_if(folders, [](const fs::path& entry) {
    std::error_code unreadable;
    if (fs::is_directory(entry, unreadable) && access(entry.c_str(), R_OK | X_OK) != 0) {
      throw bad_input("cannot look into {}: {}. Check its permissions.", entry.string(),
                      errno_text());
    }
    return !visit_files(entry, has_picture_suffix);
  });
  return folders;
}

Splits read_picture_folders(const fs::path& train, const fs::path& test,
                            const ReadOptions& options) {
  Splits data;
  for (const fs::path& own : class_folders(train)) data.class_names.push_back(own.filename());
  int strays = 0;
  const Listing for_training = list_pictures(train, data.class_names, strays);
  const Listing for_testing =
      test.empty() ? Listing() : list_pictures(test, data.class_names, strays);
  for (std::string& name : data.class_names) name = valid_utf8(name);
  for (const fs::path& entry : entries_of(train)) {
    std::error_code unreadable;
    if (!fs::is_directory(entry, unreadable) || visit_files(entry, has_picture_suffix)) continue;
    data.remarks.push_back(
        fmt::format("warning: {} has no PNG or JPEG file, and is no class", entry.string()));
  }
  if (strays > 0)
    data.remarks.push_back(
        fmt::format("ignored {} of other kinds than PNG and JPEG", count_of(strays, "file")));

  std::vector<int> size = options.image_size;
  const fs::path first = size.empty() ? for_training.files.at(0) : "";
  if (size.empty()) {
    const Image picture = read_image(first);
    if (3 * picture.area() > kMostFeatures) {
      throw bad_input("{} is {}x{}, too large to train on. Give an --image-size.", first.string(),
                      picture.height, picture.width);
    }
    size = {picture.height, picture.width};
  }
  // Grey, until a picture shows otherwise.
  for (const int channels : {1, 3}) {
    try {
      const Dataset like{
          .pixels = {}, .labels = {}, .height = size[0], .width = size[1], .channels = channels};
      data.train = decode_all(for_training, like, first);
      data.test = decode_all(for_testing, like, first);
      break;
    } catch (const MeetsColour&) {
      continue;
    }
  }
  return data;
}

Dataset resized(const Dataset& data, int height, int width) {
  Dataset result = data;
  result.height = height;
  result.width = width;
  require_memory(static_cast<double>(result.pixel_count()), "the data at this --image-size");
  uint8_t* pixels = result.allocate_pixels();
  in_parallel(data.count, [&](size_t i) {
    const Image picture{data.channels, data.height, data.width, {data.image(i), data.image(i + 1)}};
    std::ranges::copy(resized(picture, height, width).pixels, pixels + i * result.features());
  });
  return result;
}

}  // namespace ddp
