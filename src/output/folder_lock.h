#pragma once

#include "util/descriptor.h"
#include "util/files.h"

namespace ddp {

// Who wants a folder.
struct Claimant {
  std::string name;     // for others' messages
  int64_t job = 0;      // SLURM's id, or 0
  int64_t restart = 0;  // of that job
  double patience = 0;  // seconds to wait for a holder that may be ending
};

// Keeps other runs out of a folder. The kernel holds the lock, so it ends with the process.
class FolderLock {
 public:
  FolderLock(const fs::path& folder, const Claimant& claimant);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  bool is_in_place() const;

  fs::path path_;
  Descriptor file_;
};

}  // namespace ddp
