#pragma once

#include <map>
#include <string>
#include <vector>

namespace ddp {

// A data set that can be downloaded.
struct CatalogueEntry {
  std::string credit;
  std::vector<std::string> folders;  // where torchvision, Kaggle and unpackers leave it
  std::vector<std::string> mirrors;
  std::string digest;                        // sha256 or md5
  std::map<std::string, std::string> files;  // name -> digest in hex
  std::vector<double> mean{};                // the usual normalisation
  std::vector<double> std{};
};

// data/catalogue.json, which the build puts into the executable.
std::map<std::string, CatalogueEntry> catalogue();

}  // namespace ddp
