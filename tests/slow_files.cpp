// Preloaded, this makes each opening of a PNG take SLOW_SECONDS, and that of a path with
// STALLED_FILE in it wait for as long as a file named "stall" exists in the working folder.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>

extern "C" int open(const char* path, int flags, int mode) {
  constexpr int kWorkingFolder = -100;
  const char* seconds = std::getenv("SLOW_SECONDS");
  if (seconds != nullptr && std::string_view(path).ends_with(".png"))
    usleep(1e6 * std::atof(seconds));
  const char* stalled = std::getenv("STALLED_FILE");
  while (stalled != nullptr && std::string_view(path).find(stalled) != std::string_view::npos &&
         access("stall", F_OK) == 0)
    usleep(10000);
  return static_cast<int>(syscall(SYS_openat, kWorkingFolder, path, flags, mode));
}
