#pragma once

#include <fmt/format.h>

#include "engine/nn/model.h"

namespace ddp {

// Digests the bits of arrays on their device. It allocates nothing then, which would wait for all
// that the device has queued.
class Digester {
 public:
  explicit Digester(Backend& backend) : backend_(backend) {}

  std::string digest_of(const Arrays& arrays) const {
    if (arrays.size() > kMostArrays) throw std::logic_error("too many arrays for one digest");
    std::vector<Sums> sums(arrays.size());
    backend_.upload(sums_.get(), sums.data(), sums.size() * sizeof(Sums));
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (!arrays[i].empty())
        backend_.run(Checksum{blocks_of(arrays[i].data(), arrays[i].size()), sums_.get() + i});
    }
    backend_.download(sums.data(), sums_.get(), sums.size() * sizeof(Sums));
    uint64_t digest = 0;
    for (const Sums& own : sums)
      digest =
          Random(digest, Purpose::weights, std::llround(own.first)).bits(std::llround(own.second));
    return fmt::format("{:012x}", digest >> 16);
  }

 private:
  static constexpr size_t kMostArrays = 8;

  Backend& backend_;
  std::shared_ptr<Sums> sums_ = backend_.make<Sums>(kMostArrays);
};

}  // namespace ddp
