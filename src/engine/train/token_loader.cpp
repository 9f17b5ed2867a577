#include "engine/train/token_loader.h"

#include <libdeflate.h>

namespace ddp {

std::function<Loaders(Backend&)> token_loaders(std::shared_ptr<const std::vector<uint16_t>> ids,
                                               int length) {
  const uint32_t crc = libdeflate_crc32(0, ids->data(), ids->size() * sizeof(uint16_t));
  return [ids = std::move(ids), length, crc](Backend& backend) {
    return Loaders{.train = std::make_unique<TokenLoader>(backend, ids, length),
                   .checksum = fmt::format("{:08x}", crc)};
  };
}

}  // namespace ddp
