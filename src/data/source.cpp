#include "data/source.h"

#include <unistd.h>

#include <algorithm>

#include "data/download.h"
#include "data/read_splits.h"
#include "util/error.h"
#include "util/log.h"

namespace ddp {

DataSource::DataSource(fs::path data_dir, std::string dataset, CatalogueEntry entry,
                       ReadOptions options)
    : data_dir_(std::move(data_dir)),
      dataset_(std::move(dataset)),
      entry_(std::move(entry)),
      options_(std::move(options)) {}

std::vector<fs::path> DataSource::candidates() const {
  std::vector<fs::path> places{own_folder(), data_dir_};
  for (const std::string& folder : entry_.folders) places.push_back(data_dir_ / folder);
  return places;
}

std::vector<DataFiles> DataSource::find() const {
  std::vector<DataFiles> found;
  for (const fs::path& place : candidates()) {
    DataFiles files = look_into(place, options_);
    // MNIST's files may well lie in the same --data_dir as a set in colour.
    const bool of_another = entry_.mean.size() > 1 && place != own_folder() &&
                            (files.kind == DataFiles::idx || files.kind == DataFiles::csv);
    if (files.kind != DataFiles::none && !of_another) found.push_back(std::move(files));
  }
  std::ranges::stable_sort(
      found, {}, [](const DataFiles& files) { return std::pair(!files.complete, files.kind); });
  return found;
}

std::string DataSource::warning_of_lookalike() const {
  const fs::path seen = lookalike_in(data_dir_);
  if (seen.empty()) return "";
  return fmt::format(
      "warning: {} is not used, and the data is {}. For your own, --data_dir needs train.csv, or "
      "train/<class>/ with pictures, or names the table itself; CIFAR-10 needs --dataset cifar10",
      seen.string(), dataset_);
}

bool DataSource::needs_download() const {
  const std::vector<DataFiles> found = find();
  if (found.empty()) return options_.subset.empty();
  const DataFiles& best = found[0];
  if (best.complete || best.kind != DataFiles::idx || best.place != own_folder()) return false;
  for (size_t i = 0; i < kIdxNames.size(); ++i) {
    const fs::path& file = best.paths[i];
    const auto digest = entry_.files.find(fmt::format("{}.gz", kIdxNames[i]));
    if (!file.empty() && (access(file.c_str(), R_OK) != 0 || digest == entry_.files.end() ||
                          hex_digest(entry_.digest, read_file(file)) != digest->second)) {
      return false;
    }
  }
  return true;
}

void DataSource::download() const {
  if (access((data_dir_ / ".").c_str(), X_OK) != 0 && errno != ENOENT) {
    throw bad_input("cannot look into {}: {}. Give --data_dir a folder that you may read.",
                    data_dir_.string(), errno_text());
  }
  std::vector<std::string> tried;
  for (const fs::path& candidate : candidates()) tried.push_back(candidate.string());
  note("{} ({}) is not in {}", dataset_, entry_.credit, fmt::join(tried, ", "));
  if (const std::string warning = warning_of_lookalike(); !warning.empty()) note("{}", warning);
  prepare_folder(own_folder(), "--data_dir");
  std::vector<std::string> names;
  for (const auto& [name, digest] : entry_.files) {
    if (!fs::exists(own_folder() / name)) names.push_back(name);
  }
  std::stable_partition(names.begin(), names.end(),
                        [](const std::string& name) { return name.starts_with("train"); });
  try {
    ddp::download(entry_, names, own_folder());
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
  const std::vector<DataFiles> found = find();
  if (found.empty()) {
    throw bad_input(
        "there are no files of the --subset '{}' in {}. Check both that and --data_dir.",
        options_.subset, data_dir_.string());
  }
  Splits data = read_splits(found[0], options_);
  const Dataset& train = data.train;
  data.remarks.insert(
      data.remarks.begin(),
      fmt::format("data: {} training and {} test images of {}x{}{}, from {}", train.count,
                  data.test.count, train.height, train.width,
                  train.channels == 1 ? "" : " in colour", found[0].place.string()));
  if (found.size() == 1 && found[0].place == own_folder()) {
    if (std::string warning = warning_of_lookalike(); !warning.empty())
      data.remarks.push_back(std::move(warning));
  }
  for (size_t i = 1; i < found.size(); ++i) {
    // An archive beside a folder is what that was unpacked from.
    if (!found[i].complete || !fs::is_directory(found[i].place)) continue;
    data.remarks.push_back(fmt::format("warning: {} holds a data set too, which is not used",
                                       found[i].place.string()));
  }
  return data;
}

}  // namespace ddp
