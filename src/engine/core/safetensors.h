#pragma once

#include "engine/core/files.h"
#include "engine/core/state_dict.h"

namespace ddp {

using Metadata = std::map<std::string, std::string>;

struct TensorFile {
  StateDict tensors;
  Metadata metadata;
};

// In fp32, but for counts. Adds a checksum of the whole file to the metadata. The tensors are
// read into `staging`, if that is given: see StagedWriter.
void write_safetensors(const TensorFile& file, const WriteAt& write,
                       const std::shared_ptr<void>& staging = {});

bool is_safetensors(const OpenFile& file);

// Unverified, and empty if it cannot be read.
Metadata peek_metadata(const OpenFile& file);

// Verifies the checksum where there is one. An error's message continues "cannot load FILE: ".
TensorFile read_safetensors(const OpenFile& file);

// The tensors of a file that this process has just written, also once its name is gone.
class SavedTensors {
 public:
  SavedTensors() = default;
  explicit SavedTensors(OpenFile file);

  bool was_written_to() const { return file_.was_written_to(); }

  // Throws if they are no longer what was written. That is quick unless the file has been touched.
  void require_unchanged() const;

  StateDict tensors;

 private:
  OpenFile file_;
  std::string checksum_;
};

}  // namespace ddp
