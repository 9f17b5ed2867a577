#pragma once

#include <openssl/ossl_typ.h>

#include <vector>

#include "app/data/catalogue.h"
#include "engine/core/files.h"

namespace ddp {

// Fetches each of `names` from the first of the entry's mirrors that sends the right checksum;
// nothing else reaches the folder. If none does, the error lists why, mirror by mirror.
void download(const CatalogueEntry& entry, const std::vector<std::string>& names,
              const fs::path& folder);

class Digest {
 public:
  explicit Digest(const std::string& algorithm);
  Digest& add(std::string_view bytes);
  std::string hex();

 private:
  std::shared_ptr<EVP_MD_CTX> context_;
};

inline std::string hex_digest(const std::string& algorithm, std::string_view bytes) {
  return Digest(algorithm).add(bytes).hex();
}

}  // namespace ddp
