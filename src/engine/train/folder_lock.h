#pragma once

#include "engine/core/descriptor.h"
#include "engine/core/files.h"

namespace ddp {

// Who holds a folder's lock, or wants it.
struct LockOwner {
  static LockOwner this_process(double patience = 0);

  std::string name;     // for others' messages
  int64_t job = 0;      // SLURM's id, or 0
  int64_t restart = 0;  // of that job
  double patience = 0;  // seconds to wait for a holder that may be ending
};

// A folder that other runs are kept out of. The kernel holds the lock, so it ends with the process.
class FolderLock {
 public:
  FolderLock(fs::path folder, const LockOwner& owner);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  // Its name now: it may have been moved.
  fs::path path() const;

  // Calls work(folder) with a path that leads to the very folder that was locked, whatever has
  // its name by now. Throws if that is gone, or no longer locked.
  void within(const std::function<void(const fs::path&)>& work) const;

 private:
  bool is_in_place() const;

  fs::path name_;
  Descriptor folder_;
  fs::path inside_;  // by way of that descriptor
  fs::path lock_;
  Descriptor file_;
};

}  // namespace ddp
