#include "app/util/nameless_file.h"

#include <fcntl.h>
#include <fmt/format.h>

namespace ddp {

NamelessFile::NamelessFile(fs::path path)
    : path_(std::move(path)),
      file_(open((path_.parent_path() / ".").c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666)) {
  if (file_) return;
  // NFS and most parallel file systems lack O_TMPFILE.
  const fs::path temporary = temporary_beside(path_);
  file_ = create_file(temporary);
  require_written(file_ && unlink(temporary.c_str()) == 0, path_);
}

void NamelessFile::write(uint64_t offset, std::string_view bytes) const {
  write_at(file_, offset, bytes, path_);
}

std::string NamelessFile::handle() const {
  return fmt::format("{}/fd/{}", fs::canonical("/proc/self").string(), file_.get());
}

// A file that has had a name can get no other, and is copied.
void NamelessFile::save_as(const fs::path& name) const {
  if (linkat(AT_FDCWD, handle().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0) return;
  constexpr uint64_t kPiece = 1 << 22;
  const OpenFile from = content();
  const Descriptor copy = create_file(name);
  require_written(static_cast<bool>(copy), path_);
  for (uint64_t offset = 0; offset < from.size; offset += kPiece)
    write_at(copy, offset, from.text(offset, std::min(kPiece, from.size - offset)), path_);
  require_written(fsync(copy.get()) == 0, path_);
}

void NamelessFile::name_together(const std::vector<const NamelessFile*>& files) {
  for (const NamelessFile* file : files)
    require_written(fsync(file->file_.get()) == 0, file->path_);
  std::vector<fs::path> temporaries;
  try {
    for (const NamelessFile* file : files) {
      temporaries.push_back(temporary_beside(file->path_));
      file->save_as(temporaries.back());
    }
    unlink(files.back()->path_.c_str());
    for (size_t i = 0; i < files.size(); ++i)
      require_written(rename(temporaries[i].c_str(), files[i]->path_.c_str()) == 0,
                      files[i]->path_);
  } catch (...) {
    for (const fs::path& temporary : temporaries) unlink(temporary.c_str());
    throw;
  }
  sync_folder_of(files.back()->path_);
}

}  // namespace ddp
