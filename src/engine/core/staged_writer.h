#pragma once

#include <libdeflate.h>

#include <algorithm>
#include <future>
#include <utility>

#include "engine/core/files.h"

namespace ddp {

// Writes a file from its start through two buffers: a thread writes one while the other is filled.
// It takes the checksum of each piece while that is in the cache.
class StagedWriter {
 public:
  static constexpr size_t kStagingBytes = 1 << 20;

  // The buffers are the halves of `staging`. If that is null, it makes its own.
  StagedWriter(const WriteAt& write, std::shared_ptr<void> staging)
      : write_(write),
        staging_(staging ? std::move(staging) : std::shared_ptr<char[]>(new char[kStagingBytes])) {}

  // Calls fill(first, values) until there are `count` values. The file so far must align them.
  template <class T, class Fill>
  void append(int64_t count, const Fill& fill) {
    for (int64_t first = 0; first < count;) {
      if (filled_ == kHalf) hand_over();
      const std::span<T> values(reinterpret_cast<T*>(buffer() + filled_),
                                std::min<size_t>(count - first, (kHalf - filled_) / sizeof(T)));
      fill(first, values);
      crc_ = libdeflate_crc32(crc_, values.data(), values.size_bytes());
      filled_ += values.size_bytes();
      first += std::ssize(values);
    }
  }

  // Returns the CRC-32 of all that is written.
  uint32_t finish() {
    await(writing_);
    write_(offset_, {buffer(), filled_});
    return crc_;
  }

 private:
  static constexpr size_t kHalf = kStagingBytes / 2;

  static void await(const std::shared_future<void>& write) {
    if (write.valid()) write.get();
  }

  char* buffer() const { return static_cast<char*>(staging_.get()) + offset_ % kStagingBytes; }

  // The next write is ready to start as soon as the one before it ends.
  void hand_over() {
    const std::shared_future<void> earlier = writing_;
    writing_ = std::async(std::launch::async,
                          [this, before = earlier, offset = offset_, bytes = buffer()]() mutable {
                            await(std::exchange(before, {}));
                            write_(offset, {bytes, kHalf});
                          });
    offset_ += kHalf;
    filled_ = 0;
    await(earlier);  // which has had the buffer that is filled next
  }

  const WriteAt& write_;
  std::shared_ptr<void> staging_;
  uint64_t offset_ = 0;  // of the buffer that is being filled
  size_t filled_ = 0;
  uint32_t crc_ = 0;
  std::shared_future<void> writing_;  // last, since its destructor waits for the thread
};

}  // namespace ddp
