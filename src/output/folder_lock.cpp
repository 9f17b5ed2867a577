#include "output/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>
#include <thread>

#include "util/error.h"
#include "util/log.h"
#include "util/stopwatch.h"

namespace ddp {
namespace {

Claimant holder_of(const fs::path& lock) {
  Claimant holder{"a process"};
  std::ifstream file(lock);
  std::getline(file >> holder.job >> holder.restart >> std::ws, holder.name);
  return holder;
}

}  // namespace

// A file and not the folder, since NFS shares only the locks of what is open for writing.
FolderLock::FolderLock(const fs::path& folder, const Claimant& claimant) : path_(folder / ".lock") {
  for (const Stopwatch waited;; std::this_thread::sleep_for(Seconds(0.05))) {
    file_ = Descriptor(open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
    if (!file_) {
      throw bad_input("cannot open {}: {}. Remove it if no run is using the folder.",
                      path_.string(), errno_text());
    }
    if (flock(file_.get(), LOCK_EX | LOCK_NB) == 0) {
      if (is_in_place()) break;
      continue;  // its holder has just removed it
    }
    if (errno != EWOULDBLOCK) {
      note("warning: cannot lock {}: {}. Start no second run in that folder.", path_.string(),
           errno_text());
      return;
    }
    const Claimant holder = holder_of(path_);
    // A file server keeps a crashed node's locks for minutes. SLURM has ended that start.
    const bool stale =
        claimant.job != 0 && holder.job == claimant.job && holder.restart < claimant.restart;
    if (stale && unlink(path_.c_str()) == 0) continue;
    if (waited.seconds() >= claimant.patience) {
      throw bad_input("{} is in use by another run: {}. End it, or choose another --output-dir.",
                      folder.string(), holder.name);
    }
  }
  std::ofstream(path_) << claimant.job << ' ' << claimant.restart << ' ' << claimant.name << '\n';
}

FolderLock::~FolderLock() {
  if (is_in_place()) unlink(path_.c_str());
}

bool FolderLock::is_in_place() const {
  struct stat opened {};
  struct stat named {};
  return fstat(file_.get(), &opened) == 0 && stat(path_.c_str(), &named) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace ddp
