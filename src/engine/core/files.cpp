#include "engine/core/files.h"

#include <fcntl.h>
#include <libdeflate.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>

#include "engine/core/error.h"

namespace ddp {
namespace {

bool has_changed(const Descriptor& file, const struct stat& before) {
  struct stat now {};
  return fstat(file.get(), &now) == 0 &&
         (now.st_size != before.st_size || now.st_mtim.tv_sec != before.st_mtim.tv_sec ||
          now.st_mtim.tv_nsec != before.st_mtim.tv_nsec);
}

// A write into tmpfs spends most of its time on allocating pages, and holds the file's lock. A
// mapping takes no such lock, so this thread allocates the pages from the file's end backwards. It
// ignores failures, since the write reports a full disk.
std::jthread allocate_beside_writes(const Descriptor& file, int64_t size) {
  constexpr int64_t kPiece = 1 << 20;
  struct statfs system {};
  const bool is_in_memory = fstatfs(file.get(), &system) == 0 && system.f_type == TMPFS_MAGIC;
  if (size < kPiece || !is_in_memory || ftruncate(file.get(), size) != 0) return {};
  return std::jthread([&file, size](const std::stop_token& stop) {
    for (int64_t piece = size / kPiece - 1; piece >= 0 && !stop.stop_requested(); --piece) {
      void* pages =
          mmap(nullptr, kPiece, PROT_READ, MAP_SHARED | MAP_POPULATE, file.get(), piece * kPiece);
      if (pages != MAP_FAILED) munmap(pages, kPiece);
    }
  });
}

}  // namespace

// Process ids repeat across the nodes of a shared file system, so the name is random.
fs::path temporary_beside(const fs::path& path) {
  return path.parent_path() /
         fmt::format(".{}.{:08x}.tmp", path.filename().string(), std::random_device()());
}

Descriptor create_file(const fs::path& path) {
  return Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
}

void write_at(const Descriptor& file, uint64_t offset, std::string_view bytes,
              const fs::path& path) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written = pwrite(file.get(), &bytes[done], bytes.size() - done, offset + done);
    require_written(written >= 0 || errno == EINTR, path);
    done += std::max<ssize_t>(written, 0);
  }
}

// A rename outlives a power cut once its folder is synced. Not every file system can do that.
void sync_folder_of(const fs::path& path) {
  const Descriptor folder(open((path.parent_path() / ".").c_str(), O_RDONLY | O_CLOEXEC));
  if (folder) fsync(folder.get());
}

OpenFile open_file(const fs::path& path, bool must_not_change) {
  const auto unreadable = [path](const std::string& cause) {
    return bad_input("cannot read {}: {}. Check the path and its permissions.", path.string(),
                     cause);
  };
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const auto file =
      std::make_shared<Descriptor>(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  struct stat status {};
  if (!*file || fstat(file->get(), &status) != 0) throw unreadable(errno_text());
  if (!S_ISREG(status.st_mode)) throw unreadable("it is not a file");

  const auto read = [=](uint64_t offset, std::span<char> into) {
    for (size_t done = 0; done < into.size();) {
      const ssize_t got = pread(file->get(), &into[done], into.size() - done, offset + done);
      if (got < 0 && errno != EINTR) throw unreadable(errno_text());
      done += std::max<ssize_t>(got, 0);
      if (got == 0 || (must_not_change && has_changed(*file, status))) {
        throw bad_input("{} {} while it was read. Start again once nothing writes to it.",
                        path.string(), got == 0 ? "shrank" : "changed");
      }
    }
  };
  return {static_cast<uint64_t>(status.st_size), read, [=] { return has_changed(*file, status); }};
}

std::string read_file(const fs::path& path) {
  const OpenFile file = open_file(path);
  return file.text(0, file.size);
}

uint32_t crc32_of(const OpenFile& file, uint64_t offset, uint32_t crc) {
  constexpr uint64_t kPiece = 1 << 18;
  for (std::string piece; offset < file.size; offset += kPiece) {
    piece.resize(std::min(kPiece, file.size - offset));
    file.read(offset, piece);
    crc = libdeflate_crc32(crc, piece.data(), piece.size());
  }
  return crc;
}

std::string read_proc(const fs::path& name) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + name.string()).rdbuf();
  return text.str();
}

void require_written(bool done, const fs::path& path) {
  if (done) return;
  throw failure("cannot write {}: {}. Check the disk's space, quota and permissions.",
                path.string(), errno_text());
}

void write_file(const fs::path& path, std::string_view bytes) {
  write_file_in_pieces(path, [&](const WriteAt& write) { write(0, bytes); });
}

void write_file_in_pieces(const fs::path& path, const std::function<void(const WriteAt&)>& fill,
                          int64_t least_size) {
  const fs::path temporary = temporary_beside(path);
  const Descriptor file = create_file(temporary);
  require_written(static_cast<bool>(file), path);
  try {
    const std::jthread allocating = allocate_beside_writes(file, least_size);
    fill([&](uint64_t offset, std::string_view bytes) { write_at(file, offset, bytes, path); });
    require_written(fsync(file.get()) == 0 && rename(temporary.c_str(), path.c_str()) == 0, path);
  } catch (...) {
    unlink(temporary.c_str());
    throw;
  }
  sync_folder_of(path);
}

void prepare_folder(const fs::path& folder, std::string_view flag) {
  std::error_code error;
  fs::create_directories(folder, error);
  const fs::path probe = temporary_beside(folder / "probe");
  if (error || !create_file(probe)) {
    throw bad_input("cannot write into {}: {}. Choose another folder with {}.", folder.string(),
                    error ? error.message() : errno_text(), flag);
  }
  unlink(probe.c_str());
}

bool path_exists(const fs::path& path) {
  std::error_code absent;
  return fs::exists(path, absent);
}

bool are_one_file(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return fs::equivalent(a, b, absent);
}

bool is_a_folder(const fs::path& path) {
  std::error_code absent;
  return fs::is_directory(path, absent);
}

fs::path nearest_existing(const fs::path& path) {
  fs::path nearest = fs::absolute(path);
  std::error_code unreadable;
  while (!fs::exists(fs::symlink_status(nearest, unreadable))) nearest = nearest.parent_path();
  return nearest;
}

std::string shell_word(const fs::path& path) {
  const std::string& text = path.native();
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '/' || c == '.' || c == '_' || c == '-' || c == ',' ||
           c == '=';
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

}  // namespace ddp
