// Megatron's pair of files. PREFIX.bin has the token ids end to end, and PREFIX.idx tells where
// sentences and documents begin. Both are read where they lie, so their size costs no memory.
#pragma once

#include <algorithm>
#include <vector>

#include "engine/core/error.h"
#include "engine/core/files.h"

namespace ddp {

// After it come each sentence's length (i32), each sentence's offset in the .bin (i64), and each
// document's first sentence (i64), with the count of sentences last. All are little-endian.
struct [[gnu::packed]] IndexHeader {
  static constexpr uint8_t kInt32 = 4, kUint16 = 8;

  char magic[9] = "MMIDIDX";
  uint64_t version = 1;
  uint8_t type = kUint16;
  uint64_t sentences = 0;
  uint64_t document_bounds = 1;
};

// An array in a file, of which one piece at a time is in memory.
template <class T>
class FileArray {
 public:
  FileArray(OpenFile file, uint64_t offset, int64_t size, int64_t piece)
      : file_(std::move(file)), offset_(offset), size_(size), piece_(piece) {}

  T operator[](int64_t i) {
    if (i < first_ || i >= first_ + std::ssize(values_)) {
      first_ = i;
      values_.resize(std::min(piece_, size_ - i));
      file_.read(offset_ + i * sizeof(T),
                 {reinterpret_cast<char*>(values_.data()), values_.size() * sizeof(T)});
    }
    return values_[i - first_];
  }

 private:
  OpenFile file_;
  uint64_t offset_;
  int64_t size_, piece_;
  int64_t first_ = 0;
  std::vector<T> values_;
};

class Corpus {
 public:
  // Refuses files that are cut or no pair. `prefix` is for messages.
  Corpus(const std::string& prefix, OpenFile index, OpenFile ids, int vocabulary_size);

  int64_t documents() const { return static_cast<int64_t>(header_.document_bounds) - 1; }
  int64_t sentences() const { return static_cast<int64_t>(header_.sentences); }
  int64_t tokens() const { return static_cast<int64_t>(ids_.size) / width_; }

  const std::string& name() const { return prefix_; }  // safe to print

  // Identifies the corpus by its counts and a checksum of its first tokens.
  const std::string& fingerprint() const { return fingerprint_; }

  // The share that this id has of the first million tokens.
  double share_of(int32_t id) const;

  // The index's arrays, which are read `piece` entries at a time.
  FileArray<int32_t> lengths(int64_t piece) const {
    return {index_, sizeof header_, sentences(), piece};
  }
  FileArray<int64_t> document_bounds(int64_t piece) const {
    return {index_, sizeof header_ + 12 * header_.sentences, documents() + 1, piece};
  }

  // Refuses an id beyond the vocabulary.
  std::vector<std::vector<int32_t>> read_sentences(int64_t first, int64_t end) const;

 private:
  void read_header();
  void check_index() const;
  std::vector<int32_t> read_ids(int64_t first, int64_t count) const;
  Error damaged(const std::string& cause) const;

  std::string prefix_;
  OpenFile index_, ids_;
  int vocabulary_size_;
  IndexHeader header_;
  int width_ = 0;  // of an id, in bytes
  std::string fingerprint_;
};

}  // namespace ddp
