// One of WebDataset's shards: a tar in which KEY.jpg is an image and KEY.cls the number of its
// class.
#pragma once

#include "app/data/bad_files.h"
#include "app/data/formats/format.h"

namespace ddp {

// Looks only at its first members, since any folder may hold a large archive that is not the data.
bool is_shard(const File& file);

// Collects the samples of one split's shards.
class ShardReader {
 public:
  // With an `alt_label`, a sample's class is that field of its KEY.json, as in timm.
  explicit ShardReader(std::string alt_label) : alt_label_(std::move(alt_label)) {}

  // Returns how many samples the shard has, whether they can be used or not.
  int64_t add(const File& shard);

  // Refuses all the samples that are bad.
  SampleList finish(Contents& contents) &&;

 private:
  using Sample = std::vector<const File*>;

  void add(const Sample& sample);
  int32_t label_in(const File& file);

  std::string alt_label_;
  FileReader reader_;
  std::vector<File> images_;
  std::vector<int32_t> labels_;
  BadFiles bad_;
  size_t seen_ = 0;
  int64_t skipped_ = 0;       // for their negative alt_label
  std::string second_image_;  // the first unused image of a sample that has several
};

}  // namespace ddp
