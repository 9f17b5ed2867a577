#include "app/data/catalogue.h"

#include <nlohmann/json.hpp>

#include "build_info.h"

namespace ddp {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CatalogueEntry, credit, folders, mirrors, digest, files, mean,
                                   std)

std::map<std::string, CatalogueEntry> catalogue() {
  return nlohmann::json::parse(kCatalogueJson).get<std::map<std::string, CatalogueEntry>>();
}

}  // namespace ddp
