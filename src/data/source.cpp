#include "data/source.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>

#include "data/cifar.h"
#include "data/download.h"
#include "data/idx.h"
#include "util/error.h"
#include "util/log.h"

namespace ddp {
namespace {

constexpr std::array<std::string_view, 4> kFiles{
    "train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte"};

// Some unpackers turn the dash before "idx" into a dot.
std::optional<fs::path> find_file(const fs::path& folder, std::string_view name) {
  std::string dotted(name);
  dotted[dotted.find("-idx")] = '.';
  for (const std::string& stem : {std::string(name), dotted}) {
    for (const char* suffix : {"", ".gz"}) {
      std::error_code unreadable;
      const fs::path path = folder / (stem + suffix);
      if (fs::is_regular_file(path, unreadable)) return path;
    }
  }
  return std::nullopt;
}

std::vector<std::string> missing_in(const fs::path& folder) {
  std::vector<std::string> missing;
  for (const std::string_view name : kFiles) {
    if (!find_file(folder, name)) missing.push_back(fmt::format("{}.gz", name));
  }
  return missing;
}

}  // namespace

DataSource::DataSource(fs::path data_dir, std::string dataset, CatalogueEntry entry)
    : data_dir_(std::move(data_dir)), dataset_(std::move(dataset)), entry_(std::move(entry)) {}

std::vector<fs::path> DataSource::candidates() const {
  if (!is_cifar()) {
    return {own_folder(), data_dir_, data_dir_ / entry_.torchvision_folder / "raw",
            data_dir_ / "raw"};
  }
  std::vector<fs::path> places;
  for (const fs::path& base : {own_folder(), data_dir_}) {
    places.insert(places.end(),
                  {base, base / "cifar-10-batches-bin", base / entry_.torchvision_folder,
                   base / "cifar-10-binary.tar.gz", base / "cifar-10-python.tar.gz"});
  }
  return places;
}

size_t DataSource::file_count() const { return is_cifar() ? kCifarBatches.size() : kFiles.size(); }

size_t DataSource::count_missing(const fs::path& place) const {
  if (!is_cifar()) return missing_in(place).size();
  std::error_code unreadable;
  if (fs::is_regular_file(place, unreadable)) return 0;
  return std::ranges::count_if(kCifarBatches, [&](std::string_view name) {
    return !fs::exists(place / name, unreadable) &&
           !fs::exists(place / fmt::format("{}.bin", name), unreadable);
  });
}

fs::path DataSource::folder() const {
  for (const size_t most_missing : {size_t{0}, file_count() - 1}) {
    for (const fs::path& candidate : candidates()) {
      if (count_missing(candidate) <= most_missing) return candidate;
    }
  }
  return own_folder();
}

std::vector<fs::path> DataSource::passed_over() const {
  std::vector<fs::path> others = candidates();
  std::erase_if(others, [this, used = folder()](const fs::path& other) {
    // An archive beside a folder is what that was unpacked from.
    return other == used || count_missing(other) != 0 || !fs::is_directory(other);
  });
  return others;
}

bool DataSource::needs_download() const {
  if (is_cifar()) return count_missing(folder()) == file_count();
  if (folder() != own_folder() || missing_in(own_folder()).empty()) return false;
  return std::ranges::all_of(kFiles, [this](std::string_view name) {
    const std::optional<fs::path> file = find_file(own_folder(), name);
    return !file ||
           (access(file->c_str(), R_OK) == 0 && hex_digest(entry_.digest, read_file(*file)) ==
                                                    entry_.files.at(fmt::format("{}.gz", name)));
  });
}

void DataSource::download() const {
  if (access((data_dir_ / ".").c_str(), X_OK) != 0 && errno != ENOENT) {
    throw bad_input("cannot look into {}: {}. Give --data_dir a folder that you may read.",
                    data_dir_.string(), errno_text());
  }
  std::vector<std::string> tried;
  for (const fs::path& candidate : candidates()) tried.push_back(candidate.string());
  note("{} ({}) is not in {}", dataset_, entry_.credit, fmt::join(tried, ", "));
  prepare_folder(own_folder(), "--data_dir");
  try {
    ddp::download(entry_,
                  is_cifar() ? std::vector{entry_.files.begin()->first} : missing_in(own_folder()),
                  own_folder());
  } catch (const Error& error) {
    if (error.status != Status::bad_input) throw;
    throw bad_input(
        "cannot download {0}: {1}\nWhere the internet can be reached, such as on a login node, run "
        "`ddp_mnist download --dataset {0} --data_dir {2}`. Or set https_proxy, name a --mirror, "
        "or copy its files into {3}.",
        dataset_, error.what(), shell_word(data_dir_), own_folder().string());
  }
}

Splits DataSource::load() const {
  const fs::path from = folder();
  if (is_cifar()) return read_cifar(from);
  std::vector<fs::path> paths;
  for (const std::string_view name : kFiles) {
    const std::optional<fs::path> path = find_file(from, name);
    if (!path) {
      throw bad_input(
          "{} is missing (with or without .gz). Copy it there, or download all of {} into another "
          "--data_dir.",
          (from / name).string(), dataset_);
    }
    paths.push_back(*path);
  }
  Splits data{read_idx(paths[0], paths[1]), read_idx(paths[2], paths[3])};
  if (data.train.height != data.test.height || data.train.width != data.test.width) {
    throw bad_input(
        "{} has images of {}x{} and {} of {}x{}. Take all four files from one data set.",
        paths[0].string(), data.train.height, data.train.width, paths[2].string(), data.test.height,
        data.test.width);
  }
  return data;
}

}  // namespace ddp
