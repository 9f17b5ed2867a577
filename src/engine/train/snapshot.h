#pragma once

#include "engine/train/digest.h"

namespace ddp {

// A copy of some arrays on their device, which another thread can read while the steps go on.
class Snapshot {
 public:
  // Null if the device cannot do that, or has no room.
  static std::unique_ptr<Snapshot> if_possible(Backend& backend, const Arrays& arrays) {
    size_t bytes = 0;
    for (const std::span<float> array : arrays) bytes += array.size_bytes();
    std::unique_ptr<Backend> reader = backend.make_second_queue(bytes);
    return reader ? std::make_unique<Snapshot>(backend, std::move(reader), arrays) : nullptr;
  }

  Snapshot(Backend& backend, std::unique_ptr<Backend> reader, const Arrays& arrays)
      : backend_(backend), reader_(std::move(reader)) {
    for (const std::span<float> array : arrays) {
      if (!array.empty()) copies_.push_back({array, backend.make<float>(array.size())});
    }
  }

  // Returns once the copy is made.
  void take() {
    for (const auto& [original, copy] : copies_) {
      backend_.run(CopyBlocks{blocks_of(original.data(), original.size()),
                              blocks_of(copy.get(), original.size())});
    }
    backend_.read(copies_.front().copy.get());
  }

  // The rest is for the other thread. It takes the addresses of the originals.
  void attach_thread() { reader_->attach_thread(); }

  Downloader downloader() const {
    return [this](void* host, const void* from, size_t bytes) {
      reader_->download(host, in_copy(static_cast<const float*>(from)), bytes);
    };
  }

  std::string digest_of(Arrays arrays) const {
    for (std::span<float>& array : arrays) array = {in_copy(array.data()), array.size()};
    return digester_.digest_of(arrays);
  }

 private:
  struct Copy {
    std::span<float> original;
    std::shared_ptr<float> copy;
  };

  // What has no copy is read where it is.
  template <class Float>
  Float* in_copy(Float* address) const {
    for (const auto& [original, copy] : copies_) {
      if (address >= original.data() && address < original.data() + original.size())
        return copy.get() + (address - original.data());
    }
    return address;
  }

  Backend& backend_;
  std::unique_ptr<Backend> reader_;
  Digester digester_{*reader_};
  std::vector<Copy> copies_;
};

}  // namespace ddp
