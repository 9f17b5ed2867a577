#pragma once

#include <vector>

#include "data/catalogue.h"
#include "data/dataset.h"
#include "util/files.h"

namespace ddp {

// Finds one data set's files at or below --data_dir, and downloads them if they are not there.
class DataSource {
 public:
  DataSource(fs::path data_dir, std::string dataset, CatalogueEntry entry);

  // The first folder that has all the files, else the first that has some, else where they go.
  // An archive counts as a folder that has all.
  fs::path folder() const;

  // Other folders that have all the files.
  std::vector<fs::path> passed_over() const;

  // Only the data set's own folder is completed by download, and only if what it has is the
  // catalogue's: the user's files are never mixed with another data set's.
  bool needs_download() const;
  void download() const;

  Splits load() const;

 private:
  fs::path own_folder() const { return data_dir_ / dataset_; }
  bool is_cifar() const { return entry_.format == "cifar"; }
  std::vector<fs::path> candidates() const;
  size_t file_count() const;
  size_t count_missing(const fs::path& place) const;

  fs::path data_dir_;
  std::string dataset_;
  CatalogueEntry entry_;
};

}  // namespace ddp
