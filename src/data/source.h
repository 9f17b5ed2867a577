#pragma once

#include "data/catalogue.h"
#include "data/data_files.h"

namespace ddp {

// Finds one data set's files at or below --data_dir, and downloads them if they are not there.
class DataSource {
 public:
  DataSource(fs::path data_dir, std::string dataset, CatalogueEntry entry,
             ReadOptions options = {});

  // Only the data set's own folder is completed by download, and only if what it has is the
  // catalogue's: the user's files are never mixed with another data set's.
  bool needs_download() const;
  void download() const;

  // Its first remark says what was read, and from where.
  Splits load() const;

 private:
  fs::path own_folder() const { return data_dir_ / dataset_; }
  std::vector<fs::path> candidates() const;

  // The best first: whole before partial, then by kind, then in the candidates' order.
  std::vector<DataFiles> find() const;

  // For a user whose own files are not recognised. Empty if there seem to be none.
  std::string warning_of_lookalike() const;

  fs::path data_dir_;
  std::string dataset_;
  CatalogueEntry entry_;
  ReadOptions options_;
};

}  // namespace ddp
